"""LangGraph: the recorder's record, or an SQLite checkpointer's database."""

from collections.abc import Iterator, Sequence

from specaudit.adapters.common.mapping import journal
from specaudit.adapters.common.transcript import Access, Call, Transcript
from specaudit.adapters.langgraph import checkpointer
from specaudit.adapters.recognition import is_sqlite
from specaudit.adapters.record import reading
from specaudit.adapters.record.threads import Threads
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.journal.history import Entry

SUFFIXES = (".jsonl", ".db", ".sqlite", ".sqlite3")
ONE_HISTORY = False


def read(files: Sequence[str], policy: Policy) -> Iterator[Entry | Problem]:
    """The journal of these records."""
    return journal(transcribe(files, policy))


def transcribe(files: Sequence[str], policy: Policy) -> Transcript:
    """What the graphs did. Several files are taken in the order in which they begin."""
    transcript = Transcript("langgraph", display_name(files[0]), policy)
    sources = [checkpointer if is_sqlite(file) else reading for file in files]
    read_files = [
        (display_name(file), list(source.facts(file, transcript)))
        for file, source in zip(files, sources, strict=True)
    ]
    threads = Threads(transcript)
    for name, facts in sorted(read_files, key=lambda one: (one[1] and one[1][0][1].ts) or 0):
        threads.follow(name, facts)
    threads.finish()
    if not transcript.problems and all(type(act) not in (Call, Access) for act in transcript.acts):
        transcript.report(Problem(transcript.file, None, sources[0].NOTHING_TO_AUDIT))
    return transcript
