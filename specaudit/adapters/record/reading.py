"""Reads the facts that the recorder wrote."""

from collections.abc import Iterator

import msgspec

from specaudit.adapters.common.json_files import damage, documents
from specaudit.adapters.common.transcript import Transcript
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.recorder.facts import RECORD_VERSION, Closed, Fact, Gap, Opened

NOTHING_TO_AUDIT = (
    "the record holds no call of a tool and no use of a Store, so there is nothing to audit; "
    "for a node that acts by itself, write node = true under [effects.NODE]"
)


def facts(path: str, transcript: Transcript) -> Iterator[tuple[int, Fact]]:
    """Each fact with its line. What the recorder says that it missed is reported."""
    name = display_name(path)
    transcript.add_blind_spot(
        "what nodes do outside LangChain tools and the Store, unless marked node = true"
    )
    unclosed: dict[str, int] = {}
    has_begun = False
    for value, _, line in documents(path, transcript.report):
        try:
            if not has_begun and not (isinstance(value, dict) and value.get("fact") == "opened"):
                raise ValueError("this is not the start of a record from `specaudit record`")
            fact = _fact(value)
        except msgspec.ValidationError as error:
            transcript.report(Problem(name, line, f"the fact is damaged: {damage(error)}"))
            continue
        except ValueError as error:
            transcript.report(Problem(name, line, str(error)))
            return
        has_begun = True
        if isinstance(fact, Opened):
            unclosed[fact.id] = line
        elif isinstance(fact, Closed):
            unclosed.pop(fact.of, None)
        elif isinstance(fact, Gap):
            transcript.report(Problem(name, line, f"the recorder missed {fact.what}"))
        else:
            yield line, fact
    if unclosed:
        transcript.add_blind_spot(
            "the end of a recording: its process was killed, or is still running"
        )


def _fact(value: object) -> Fact:
    match value:
        case {"fact": "opened", "version": int(version)} if version > RECORD_VERSION:
            raise ValueError(
                f"the record is of format {version}, and this specaudit reads format "
                f"{RECORD_VERSION}; upgrade specaudit"
            )
    fact: Fact = msgspec.convert(value, Fact, strict=False)
    return fact
