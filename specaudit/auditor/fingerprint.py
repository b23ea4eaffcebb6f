"""What makes two findings the same kind of fault, in one run or across recordings.

A name becomes a pattern, with a `*` in place of whatever changes from one recording to the next.
Baselines store these patterns, so a change to them would make known faults fail again.
"""

import re
import string
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from specaudit.redact import mask

if TYPE_CHECKING:
    from specaudit.auditor.findings import Finding

Topic = Literal["effect", "resource", "unit"]
TOPICS = get_args(Topic)


class Fingerprint(NamedTuple):
    """A kind of fault: a rule, and the pattern of what its findings are about."""

    rule: str
    topic: Topic
    pattern: str

    @property
    def digest(self) -> str:
        return digest(*self)

    def __str__(self) -> str:
        return f"{self.rule} of {self.topic} {self.pattern}"


def fingerprint_of(
    finding: "Finding", project: str | None = None, *, hide: Callable[[str], str] = mask
) -> Fingerprint:
    """The kind of fault that a finding shows. A path under `project` is taken from there.

    Names go through `hide` first, or a secret in one could be guessed from the digest.
    """
    if finding.effect is not None:
        return Fingerprint(finding.rule, "effect", effect_pattern(hide(finding.effect)))
    unit = hide(finding.unit or "")
    if finding.resource is None:
        return Fingerprint(finding.rule, "unit", unit_pattern(unit))
    resource = hide(finding.resource).removeprefix(project or "")
    actors = {line.actor for line in (finding.primary, *finding.related)} - {"trunk"}
    branches = frozenset([actor for actor in actors if actor in resource])
    if unit and f"/{unit}/" in f"/{resource}" and name_pattern(unit) == unit:
        # A unit's own folder, under a name that does not look generated.
        resource = f"/{resource}".replace(f"/{unit}/", "/*/")[1:]
    return Fingerprint(finding.rule, "resource", name_pattern(resource, branches))


@lru_cache(maxsize=1 << 12)
def digest(*parts: str) -> str:
    import hashlib  # slow to load, and a clean audit never needs it

    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:16]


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
_STRAY_SEPARATORS = re.compile(
    r"(?:(?<![^\W_])|(?<=[-_]))[-_]{1,4}(?=\*)|(?<=\*)[-_]{1,4}(?![^\W_])"
)
_ADJACENT_STARS = re.compile(r"\*(?:[-_.:]*\*)+=*")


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
    return _ADJACENT_STARS.sub("*", name)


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
    """The pattern of words that `-` or `_` join."""
    tokens = () if phrase.islower() else _TOKEN.findall(phrase)
    # A base64 id has `-` and `_` inside, which cut it into pieces too short to judge.
    pieces = "".join(token for token in tokens if not _WORD.fullmatch(token))
    mixed_case = pieces not in (pieces.lower(), pieces.upper())
    if mixed_case and 9 <= len(pieces) <= oddness(pieces):
        phrase = _TOKEN.sub(lambda token: token[0] if _WORD.fullmatch(token[0]) else "*", phrase)
        return _STRAY_SEPARATORS.sub("", phrase)
    return _TOKEN.sub(_token, phrase)


def _token(match: re.Match[str]) -> str:
    """The pattern of one run of letters and digits."""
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


_HEX = re.compile(r"(?:0x)?[0-9a-f]{4,}", re.IGNORECASE)
_HEX_WORDS = re.compile(
    "added|babe|bead|beef|cafe|ceded|dead|deaf|decade|deed|defaced?|facade|faced?|faded?|feed",
    re.IGNORECASE,
)
_SHORTEST = 6
_CHANGE_OF_KIND = 3  # between a letter and a digit, or from lower case to upper
_CHANCE = 3

# How rare each letter from a to z is after this one, in bits, where 3 is pure chance. Counted over
# the words in Python's standard library.
_RARITY = {
    "a": "83237649395132939121445548",
    "b": "24441666248145249224277836",
    "c": "18461772392256067341366859",
    "d": "25530557067365368334356659",
    "e": "35214447597331645112645368",
    "f": "27542267089266157233287749",
    "g": "27560732299342369225366966",
    "h": "16850786197445166352497959",
    "i": "34233439897330248322939594",
    "j": "17471777375777147515173757",
    "k": "35540439195373446414453959",
    "l": "16540588196275259633468929",
    "m": "13650777295436219735399959",
    "n": "26222416375564357621447969",
    "o": "54336548494320339133243688",
    "p": "16651674296267228132376849",
    "q": "57747775777174757437075777",
    "r": "16440548195434259323456949",
    "s": "37351563285455325621265849",
    "t": "26450572197456259223366736",
    "u": "32342449398221439122789899",
    "v": "16570577199966379569796779",
    "w": "16531672199472269224775699",
    "x": "34241494197335419541665345",
    "y": "44342556288321318512644864",
    "z": "28830488188666268664688855",
}


@lru_cache(maxsize=1 << 14)
def is_generated(token: str) -> bool:
    """Whether a run of letters and digits is a hash or random text."""
    if _HEX.fullmatch(token):
        return not _HEX_WORDS.fullmatch(token)
    return len(token) >= _SHORTEST and oddness(token) > 0


def oddness(token: str) -> int:
    """Above zero where chance explains the spelling better than language does."""
    if not token.isascii():
        return -len(token)
    bits = sorted(_bits(one, other) for one, other in pairwise(token))
    return sum(bits[:-1])  # the oddest pair may be the joint of two words, as in "mailbox"


def _bits(one: str, other: str) -> int:
    """How much rarer than chance it is for `other` to follow `one` in a word."""
    if one.isdigit() and other.isdigit():
        return 0
    if not (one + other).isalpha() or (one.islower() and other.isupper()):
        return _CHANGE_OF_KIND
    return int(_RARITY[one.lower()][ord(other.lower()) - ord("a")]) - _CHANCE
