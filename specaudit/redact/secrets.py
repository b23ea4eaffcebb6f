"""Knowing a secret by its name or its shape, and masking it in what is shown.

The shapes are our own. Scanners for source code, such as detect-secrets, know no card numbers,
headers or command lines, and take longer to load than a small audit takes to run.
"""

import re
import string
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import astuple, replace

from specaudit.redact.digests import DIGEST

MASK = "[secret]"
_WORD_SIGNS = string.ascii_letters + string.digits + "_./+=-"
Data = TypeVar("Data")

_SECRET_NAME = (
    r"(^|_)(pass(word|wd|phrase|code)?s?|pwd|secrets?|token|(api|access|auth|refresh)_?tokens?"
    r"|(api|access|account|private|secret|signing|encryption|ssh|subscription|master)_?keys?"
    r"|auth|authorization|bearer|jwt|credentials?|cookies?|sig|signature|mnemonic|seed_?phrase"
    r"|(card|cc)_?(number|num|no)|credit_?card|cv[cv]2?|(security|verification|mfa|2fa)_?code"
    r"|pin|t?otp|ssn|dsn|connection_?string)(_|\d*$)|password|(secret|apikey)$"
)


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether this is named like a password, a token or a card number."""
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(re.search(_SECRET_NAME, words))


def is_card_number(digits: str) -> bool:
    """Whether this has a card network's prefix and length, and a right check digit (Luhn's)."""
    if not re.fullmatch(r"(4\d|5[1-5]|2[2-7]|6[0245]|35)\d{14}|3[47]\d{13}|3[068]\d{12}", digits):
        return False
    doubled = "".join(str(2 * int(digit)) for digit in digits[-2::-2])
    return sum(map(int, doubled + digits[::-2])) % 10 == 0


def _is_card(found: re.Match[str]) -> bool:
    return is_card_number(re.sub(r"\D", "", found[0]))


def _is_iban(found: re.Match[str]) -> bool:
    iban = found[0].replace(" ", "")
    return int("".join(str(int(sign, 36)) for sign in iban[4:] + iban[:4])) % 97 == 1


def _is_random(found: re.Match[str]) -> bool:
    """Random text changes between capitals and small letters far more often than a path does."""
    return len(re.findall("[A-Z]+", found[0])) >= 6 and not re.search("[a-z]{8}", found[0])


def _is_no_word(found: re.Match[str]) -> bool:
    return not re.fullmatch(r"[A-Za-z][a-z]{0,15}[.,:]?", found["secret"])


def _is_named(found: re.Match[str]) -> bool:
    return is_secret(found["name"])


def _is_labelled(found: re.Match[str]) -> bool:
    """After a colon, a plain word is more often prose, as in "refresh_token: it has no class"."""
    is_password = re.fullmatch(r"(?i)pass(word|wd|phrase)|x-.*|api.?key", found["name"])
    return _is_named(found) and bool(is_password or _is_no_word(found))


def _has_long_token(text: str) -> bool:
    return b"_" * 19 in text.encode(errors="replace").translate(_AS_TOKEN)


def _has_long_number(text: str) -> bool:
    return b"0" * 9 in text.encode(errors="replace").translate(_AS_NUMBER, b" -")


def _has_secret_name(text: str) -> bool:
    """Whether a word before any `=` or `:` is named like a secret."""
    before = text.replace("=", ":").split(":")[:-1]
    return any(is_secret(piece.rstrip(" \"'\\")[-64:].rpartition(" ")[2]) for piece in before)


def _has(*words: str) -> Callable[[str], bool]:
    return lambda text: any(map(text.__contains__, words))


class _Shape(NamedTuple):
    sign: Callable[[str], bool]  # a quick first look, which every match passes
    pattern: str  # the secret is its last group, or else all of it
    confirm: Callable[[re.Match[str]], bool] | None = None


_NAME = r"(?<![\w-])(?P<name>[\w-]{1,64}+)"
_QUOTED = r"""(?P<quote>\\*["'])(?P<secret>(?:\\.|[^\\]){1,1000}?)(?:(?P=quote)|$)"""
_BARE = r"""(?P<secret>[^\s"'&;]{0,2000}[^\s"'&;,)}\]\\])"""
# What each service puts before the keys that it issues.
_ISSUERS = (
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|gl(?:pat|dt|rt)-|xox[a-z]-|xapp-"
    r"|AKIA|ASIA|AIza|ya29\.|GOCSPX-|SG\.|npm_|pypi-AgE|hf_|do[opr]_v1_|shp(?:at|ss|ca|pa)_"
    r"|sq0(?:atp|csp)-|gsk_|xai-|pplx-|lsv2_|r8_|tvly-|hv[sb]\.|lin_api_|ntn_|dckr_pat_"
    r"|sb_secret_|AGE-SECRET-KEY-"
)
_AS_TOKEN = bytes.maketrans(_WORD_SIGNS.encode(), b"_" * len(_WORD_SIGNS))
_AS_NUMBER = bytes.maketrans(b"123456789", b"0" * 9)
_has_url, _has_option = _has("://"), _has(" -", "--")
_has_word = _has("earer ", "asic ", "assword ", "asscode ", "pin ", "PIN ", "OTP ", "CVV ", "cvv ")
_CARD = r"\d{14,16}|\d{4}(?:[ -]\d{4}){3}|\d{4}[ -]\d{6}[ -]\d{4,5}"
_SHAPES = (
    _Shape(_has_option, r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?=-----END|\Z)"),
    _Shape(_has_long_token, r"(?<![\w-])eyJ[\w-]{8,}\.[\w.-]{8,}"),  # a JSON web token
    _Shape(
        _has_long_token, rf"(?<![^\W_])(?:{_ISSUERS})(?=[\w.-]{{0,99}}[\dA-Z])[\w.-]{{15,}}[\w-]"
    ),
    _Shape(_has_long_token, r"\b(?:(?:SK|dapi)[0-9a-f]{32}|[0-9a-f]{32}-us\d\d?)\b"),
    _Shape(_has_long_token, r"(?<!\d)\d{8,10}:AA[\w-]{33}"),  # a Telegram bot's token
    _Shape(_has_long_token, r"(?<![\w+])[A-Za-z0-9/+]{40}(?![\w/+=])", _is_random),  # AWS's secret
    _Shape(
        _has_long_token, r"(?<![\w+])(?:(?:MII|b3BlbnNzaC1)[\w/+\n\\]{50,}|[A-Za-z0-9/+]{86}==)=*"
    ),  # a bare key
    _Shape(_has_url, r"://[^\s/:@]*:([^\s/]+)@"),
    _Shape(_has_url, r"://([\w-]{20,})@"),
    _Shape(_has_url, r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]{16,})"),
    _Shape(_has_word, r"\b[Bb](?:earer|asic) +(?P<secret>[\w.~+/=-]{6,})", _is_no_word),
    _Shape(_has_secret_name, r"""(?i)\b(?:authorization|cookie): +([^\r\n"'\\]+)"""),
    _Shape(_has_option, r"""\s(?:-[uU] ?|--(?:proxy-)?user[ =])["']?[^\s:]*:([^\s"']+)"""),
    _Shape(_has_option, r"""\b(?:mysql\w*|sshpass|login)\b.{0,200}? -p ?["']?([^\s"']+)"""),
    _Shape(_has_option, rf"""(?<!\S)--(?P<name>[\w-]{{1,64}}) +(?!-)["']?{_BARE}""", _is_named),
    _Shape(_has_secret_name, rf"""{_NAME}(?:\\*["'])? *[=:] *(?={_QUOTED})""", _is_named),
    _Shape(_has_secret_name, rf"""{_NAME}(?: ?= ?|\\*["'] *: *)(?=(?![{{\[]){_BARE})""", _is_named),
    _Shape(_has_secret_name, rf"{_NAME}: +(?={_BARE})", _is_labelled),
    _Shape(_has_secret_name, rf"(?i)\bpassword:{_BARE}"),
    _Shape(
        _has_word,
        rf"(?i)\b(?:password|passcode|pin|otp|cvv) (?:is:? +|(?=\d{{3}})){_BARE}",
        _is_no_word,
    ),
    _Shape(_has_long_number, rf"(?<![^\W_])(?<!\d[.-])(?:{_CARD})(?![^\W_]|-\d)", _is_card),
    _Shape(_has_long_number, r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?\d{1,3})?\b", _is_iban),
    _Shape(
        _has_long_number, r"(?<![\w-])[0-8]\d\d-\d\d-\d{4}(?![\w-])"
    ),  # a US social security number
)


_BY_SIGN = {shape.sign: [s for s in _SHAPES if s.sign is shape.sign] for shape in _SHAPES}
_compiled = cache(re.compile)  # each only when its sign first shows, which a clean audit is spared


def _spans(text: str) -> list[tuple[int, int]]:
    return [
        found.span(found.re.groups)
        for sign, shapes in _BY_SIGN.items()
        if sign(text)
        for _, pattern, confirm in shapes
        for found in _compiled(pattern).finditer(text)
        if confirm is None or confirm(found)
    ]


def replace_secrets(text: str, replacement: Callable[[str], str]) -> str:
    """The text, with each secret that its shape or the name before it gives away replaced."""
    if not (spans := _spans(text)):
        return text
    pieces, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            start = max(start, done)
            pieces += [text[done:start], replacement(text[start:end])]
            done = end
    return "".join([*pieces, text[done:]])


@lru_cache(maxsize=1 << 12)
def mask(text: str) -> str:
    """The text as a report may show it: with no secret, and no digest to guess one from."""
    if "sha256:" in text or "hmac:" in text or "args " in text:
        text = DIGEST.sub(MASK, text)
    return replace_secrets(text, lambda _: MASK)


def cut(text: str, length: int) -> str:
    """The start of a text, without its last word: `mask` would not know half of a secret."""
    start = text[:length].rstrip(_WORD_SIGNS).rstrip("0123456789 -")
    return start or mask(text[: 2 * length])[:length]


def masked(data: Data) -> Data:
    """A copy of JSON data, structs or named tuples, with each text masked."""
    return cast(Data, _masked(data))


def _masked(data: Any) -> Any:
    if isinstance(data, str):
        return data if (safe := mask(data)) == data else safe  # an enum stays one
    if isinstance(data, msgspec.Struct):
        changed = {
            name: safe
            for name, old in zip(data.__struct_fields__, astuple(data), strict=True)
            if old and type(old) is not int and (safe := _masked(old)) != old
        }
        return replace(data, **changed) if changed else data
    if isinstance(data, dict):
        return {_masked(name): _masked(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return getattr(data, "_make", type(data))(map(_masked, data))
    return data
