"""Telling a generated id from a word that a person chose."""

import re
from functools import lru_cache
from itertools import pairwise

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
    if one.isdigit() and other.isdigit():
        return 0
    if not (one + other).isalpha() or (one.islower() and other.isupper()):
        return _CHANGE_OF_KIND
    return int(_RARITY[one.lower()][ord(other.lower()) - ord("a")]) - _CHANCE
