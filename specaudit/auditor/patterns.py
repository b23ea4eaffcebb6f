"""Names with a `*` in place of whatever changes from one recording to the next."""

import re
import string
from collections.abc import Iterable
from functools import lru_cache

from specaudit.auditor.generated import is_generated, oddness

_TEMP_FOLDER = re.compile(
    r"""^(?:file://)?(?:
        .*/pytest-of-[^/]+/pytest-\d+(?:/popen-gw\d+)?/[^/]+
        | (?:/private)?(?:/tmp|/var/tmp|/var/folders/[^/]+/[^/]+/T)
        | .*/(?:AppData/Local/Temp|_temp)
    )(?=/|$)""",
    re.VERBOSE,
)
# Python's `tempfile` puts eight random characters, underscores among them, after a prefix.
_TEMP_NAME = re.compile(r"((?<![^/])tmp|(?<=\{tmp\}/)[^/]*?[-_.])([a-z0-9_]{8})(?![^/.])")
_CERTAIN_ID = re.compile(
    r"""(?<![^\W_])(?:
        [0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}
        | \d{4}-?\d\d-?\d\d[T_\ ]\d\d(?:[-:]?\d\d){1,2}(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?
        | (?=[a-f]*\d)[0-9a-f]{12,}
        | (?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+
    )(?![^\W_])""",
    re.VERBOSE | re.IGNORECASE,
)
# The adapters call a unit `thread ID/NODE`, and number those that follow the first.
_ADAPTED_UNIT = re.compile(r"(thread|workflow|session|trace) .+?(/[^/]+?)?(?: #\d+)?")
_NUMBER_IN_PATH = re.compile(r"(?<=/)\d+(?![^/?])")
_PHRASE = re.compile(r"[\w-]+")
_TOKEN = re.compile(r"[^\W_]+")
_WORD = re.compile(r"[A-Z]?[a-z]{3,}")
_DIGITS = re.compile(r"\d+")
_LOOSE_JOINTS = re.compile(r"(?:(?<![^\W_])|(?<=[-_]))[-_]{1,4}(?=\*)|(?<=\*)[-_]{1,4}(?![^\W_])")
_ADJACENT = re.compile(r"\*(?:[-_.:]*\*)+=*")


@lru_cache(maxsize=1 << 12)
def effect_pattern(name: str) -> str:
    """An effect's name is code, so only an unmistakable id goes, as in `POST /orders/17/pay`."""
    return _NUMBER_IN_PATH.sub("*", _CERTAIN_ID.sub("*", name))


def unit_pattern(name: str) -> str:
    """Of an adapter's unit only the node is left, whatever its run's id looks like."""
    adapted = _ADAPTED_UNIT.fullmatch(name)
    return f"{adapted[1]} *{effect_pattern(adapted[2] or '')}" if adapted else name_pattern(name)


@lru_cache(maxsize=1 << 12)
def name_pattern(name: str, branches: frozenset[str] = frozenset()) -> str:
    """A resource's or a unit's name without its ids, its temporary folder and these branches."""
    name = _TEMP_FOLDER.sub("{tmp}", name.replace("\\", "/"))
    name = _CERTAIN_ID.sub("*", _TEMP_NAME.sub(_temp_name, name))
    name = _PHRASE.sub(lambda phrase: _phrase(phrase[0]), _without_branches(name, branches))
    return _ADJACENT.sub("*", name)


def _temp_name(match: re.Match[str]) -> str:
    prefix, random = match.groups()
    # Here a random name is likely, so it takes less oddness to be taken for one.
    letters = random.replace("_", "")
    chosen = not letters.isdigit() and oddness(letters) < (-6 if prefix == "tmp" else -1)
    return match[0] if chosen else f"{prefix}*"


def _without_branches(name: str, branches: Iterable[str]) -> str:
    # Which branch loses is up to chance, so `work/A` and `work/B` are one pattern.
    for branch in sorted(branches, key=lambda branch: (-len(branch), branch)):
        if branch in name and branch.strip(string.digits + "*"):
            name = re.sub(rf"(?<![^\W_]){re.escape(branch)}(?![^\W_])", "{branch}", name)
    return name


@lru_cache(maxsize=1 << 12)
def _phrase(phrase: str) -> str:
    tokens = () if phrase.islower() else _TOKEN.findall(phrase)
    # A base64 id has `-` and `_` inside, which cut it into pieces too short to judge.
    pieces = "".join(token for token in tokens if not _WORD.fullmatch(token))
    mixed_case = pieces not in (pieces.lower(), pieces.upper())
    if mixed_case and 9 <= len(pieces) <= oddness(pieces):
        phrase = _TOKEN.sub(lambda token: token[0] if _WORD.fullmatch(token[0]) else "*", phrase)
        return _LOOSE_JOINTS.sub("", phrase)
    return _TOKEN.sub(_token, phrase)


def _token(match: re.Match[str]) -> str:
    token = match[0]
    if token.isdecimal():
        return "*"
    for stem in (token.rstrip(string.digits), token.rstrip(string.hexdigits)):
        # A word with a counter or a hash glued on, as in `user17` or `run3fa85f64`.
        glued = token[len(stem) :]
        is_word = _WORD.fullmatch(stem) and not is_generated(stem)
        if is_word and (len(stem) > 3 if glued.isdigit() else len(glued) >= 8):
            return f"{stem}*"
    return "*" if is_generated(token) else _DIGITS.sub("*", token)
