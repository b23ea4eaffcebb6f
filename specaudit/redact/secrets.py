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
_TOKEN_CHARACTERS = string.ascii_letters + string.digits + "_./+=-"
Data = TypeVar("Data")

_SECRET_NAME = (
    r"(^|_)(pass(word|wd|phrase|code)?s?|pwd|secrets?|token|(api|access|auth|refresh)_?tokens?"
    r"|(api|access|account|private|secret|signing|encryption|ssh|subscription|master)_?keys?"
    r"|auth|authorization|bearer|jwt|credentials?|cookies?|sig|signature|mnemonic|seed_?phrase"
    r"|(card|cc)_?(number|num|no)|credit_?card|cv[cv]2?|(security|verification|mfa|2fa)_?code"
    r"|pin|t?otp|ssn|dsn|connection_?string)(_|\d*$)|password|(secret|apikey)$"
)
# A name such as `token_count` or `page_token` is about a secret, or borrows the word.
_HARMLESS_NAME = (
    r"_(count|limit|length|budget|usage|type|method|name|file|path|ttl|expiry|expires(_at|_in)?)$"
    r"|(^|_)(page|next|continuation|pagination)_token$"
)


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether this is named like a password, a token or a card number."""
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(re.search(_SECRET_NAME, words)) and not re.search(_HARMLESS_NAME, words)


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


def _is_issued(found: re.Match[str]) -> bool:
    """Unlike a name such as `sk-learn-model-2030`."""
    return _has_token(found[0].encode())


def _is_no_word(found: re.Match[str]) -> bool:
    return not re.fullmatch(r"\(?[A-Za-z][a-z]{0,15}[.,:]?", found["secret"])


def _is_named(found: re.Match[str]) -> bool:
    is_tally = found["name"] == "pass" and re.fullmatch(r"\d{1,3}", found["secret"])
    return is_secret(found["name"]) and not is_tally


def _is_labelled(found: re.Match[str]) -> bool:
    """After a colon, a plain word is more often prose, as in "refresh_token: it has no class"."""
    is_password = re.fullmatch(r"(?i)pass(word|wd|phrase)|x-.*|api.?key", found["name"])
    return _is_named(found) and bool(is_password or _is_no_word(found))


# Tables that leave only each character's kind, so that `in` can look for a run of one kind.
_AS_ALPHANUMERIC = bytes.maketrans((string.ascii_letters + string.digits).encode(), b"a" * 62)
_AS_CASE = bytes.maketrans(string.ascii_letters.encode(), b"a" * 26 + b"A" * 26)
_AS_DIGIT = bytes.maketrans(string.digits.encode(), b"0" * 10)


def _has_token(data: bytes) -> bool:
    """Whether this has a long unbroken piece, or mixed case. A UUID or a path has neither."""
    return b"a" * 14 in data.translate(_AS_ALPHANUMERIC) or b"aA" in data.translate(_AS_CASE)


def _has_secret_name(text: str) -> bool:
    """Whether a word before any `=` or `:` is named like a secret."""
    before = text.replace("=", ":").split(":")[:-1]
    return any(is_secret(piece.rstrip(" \"'\\")[-64:].rpartition(" ")[2]) for piece in before)


class _Shape(NamedTuple):
    """One way in which a secret shows in a text."""

    pattern: str  # the secret is its last group, or else the whole match
    confirm: Callable[[re.Match[str]], bool] | None = None


_NAME = r"(?<![\w-])(?P<name>[\w-]{1,64}+)"
_QUOTED = r"""(?P<quote>\\*["'])(?P<secret>(?:\\.|[^\\]){1,1000}?)(?:(?P=quote)|$)"""
_BARE = r"""(?P<secret>[^\s"'&;]{0,2000}[^\s"'&;,)}\]\\])"""
_CARD = r"\d{14,16}|\d{4}(?:[ -]\d{4}){3}|\d{4}[ -]\d{6}[ -]\d{4,5}"
# What each service puts before the keys that it issues.
_ISSUERS = (
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|gl(?:pat|dt|rt)-|xox[a-z]-|xapp-"
    r"|AKIA|ASIA|AIza|ya29\.|GOCSPX-|SG\.|npm_|pypi-AgE|hf_|do[opr]_v1_|shp(?:at|ss|ca|pa)_"
    r"|sq0(?:atp|csp)-|gsk_|xai-|pplx-|lsv2_|r8_|tvly-|hv[sb]\.|lin_api_|ntn_|dckr_pat_"
    r"|sb_secret_|sbp_|AGE-SECRET-KEY-|ATATT3|gl(?:sa|c)_|tskey-|dp\.(?:st|pt|sa)\.|sntry[su]_"
    r"|PMAK-|NRAK-|figd_|pscale_(?:tkn|pw)_|pcsk_|nvapi-|xkeysib-|pat-(?:na|eu)1-|fo1_|nfp_"
)

_TOKENS = (
    _Shape(r"eyJ(?<![\w-]eyJ)[\w-]{8,}\.[\w.-]{8,}"),  # a JSON web token
    _Shape(rf"(?<![^\W_])(?:{_ISSUERS})(?=[\w.-]{{0,99}}[\dA-Z])[\w.-]{{15,}}[\w-]", _is_issued),
    # Keys that say what they are, as Stripe's `pi_..._secret_...` does.
    _Shape(r"_(?:secret|token|pat|apikey)_(?=[a-z\d]{0,99}[A-Z])([A-Za-z\d]{20,})"),
    # Twilio, Databricks, Mailgun and Mailchimp.
    _Shape(r"(?<![\w-])(?:(?:SK|dapi|key-)[0-9a-f]{32}|[0-9a-f]{32}-us\d\d?)\b"),
    _Shape(r"re_(?<!\wre_)[A-Za-z\d]{8}_[A-Za-z\d]{24}\b"),  # Resend
    _Shape(r"(?<!\d)\d{8,10}:AA[\w-]{33}"),  # Telegram
    _Shape(r"(?<![\w+])[A-Za-z0-9/+]{40}(?![\w/+=])", _is_random),  # AWS's secret key
    # The body of a private key, and Azure's account key.
    _Shape(r"(?<![\w+])(?:(?:MII|b3BlbnNzaC1)[\w/+\n\\]{50,}|[A-Za-z0-9/+]{86}==)=*"),
    # A password's hash, from which the password can be guessed.
    _Shape(r"\$(?:2[abxy]|[156y]|argon2i?d?|scrypt|pbkdf2[\w-]{0,9})\$([\w./+$=,-]{20,})"),
)
_IN_URLS = (
    _Shape(r"://[^\s/:@]*:([^\s/]+)@"),
    _Shape(r"://([\w-]{20,})@"),
    _Shape(r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]{16,})"),
    _Shape(r"[?&](?:key|code|appid)=(?=[\w-]{0,99}?[A-Za-z\d]{20})([\w%.~=-]+)"),
)
_AFTER_DASHES = (
    _Shape(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?=-----END|\Z)"),
    _Shape(r"""\s(?:-[uU] ?|--(?:proxy-)?user[ =])["']?[^\s:]*:([^\s"']+)"""),  # curl
    _Shape(r"""\b(?:mysql\w*|mongo\w*|sshpass|login)\b.{0,200}? -p ?["']?([^\s"']+)"""),
    _Shape(r"""\b(?:redis-cli\b.{0,200}? -a|sqlcmd\b.{0,200}? -P) ?["']?([^\s"']+)"""),
    _Shape(r""" -pass(?:in|out|word)? ["']?pass:([^\s"']+)"""),  # openssl
    _Shape(rf"""(?<!\S)--(?P<name>[\w-]{{1,64}}) +(?!-)["']?{_BARE}""", _is_named),
)
_AFTER_NAMES = (
    _Shape(r"""(?i)\b(?:authorization|cookie): +([^\r\n"'\\]+)"""),
    _Shape(rf"""{_NAME}(?:\\*["'])? *[=:] *(?={_QUOTED})""", _is_named),  # name = "secret"
    _Shape(rf"""{_NAME}(?: ?= ?|\\*["'] *: *)(?=(?![{{\[]){_BARE})""", _is_named),  # name=secret
    _Shape(rf"{_NAME}: +(?={_BARE})", _is_labelled),  # name: secret
    _Shape(rf"(?i)\bpassword:{_BARE}"),
)
_AFTER_WORDS = (
    _Shape(r"\b[Bb](?:earer|asic) +(?P<secret>[\w.~+/=-]{6,})", _is_no_word),
    _Shape(rf"(?i)\b(?:password|passcode|pin|otp|cvv) (?:is:? +|(?=\d{{3}})){_BARE}", _is_no_word),
    _Shape(rf"(?i)\b(?:password|identified by) (?={_QUOTED})"),  # SQL
    _Shape(r"\blogin \S+\s+password (\S+)"),  # .netrc
    _Shape(r"(?i)\b(?:verification|security|one-time|login|access) code(?: is)?:? +(\d{4,8})\b"),
)
_IN_XML = (_Shape(r"<(?:\w+:)?(?P<name>[\w-]{1,64})(?: [^<>]*)?>(?P<secret>[^<]+)</", _is_named),)
_NUMBERS = (
    _Shape(rf"(?<![^\W_])(?<!\d[.-])(?:{_CARD})(?![^\W_]|-\d)", _is_card),
    _Shape(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?\d{1,3})?\b", _is_iban),
    _Shape(r"(?<![\w-])[0-8]\d\d-\d\d-\d{4}(?![\w-])"),  # a US social security number
)
_TELLING_WORD = re.compile(r"(?:bearer|basic|password|pin|otp|cvv|identified by) |code\b")
_compiled = cache(re.compile)  # on first use, since most audits need few of them


def _likely_shapes(text: str) -> list[_Shape]:
    """Patterns are slow, so each group has a quick test that every text with a match passes."""
    shapes: list[_Shape] = []
    data = text.encode(errors="replace")
    if _has_token(data):
        shapes += _TOKENS
    if "://" in text:
        shapes += _IN_URLS
    if "--" in text or " -" in text:
        shapes += _AFTER_DASHES
    if ("=" in text or ":" in text) and _has_secret_name(text):
        shapes += _AFTER_NAMES
    if " " in text and _TELLING_WORD.search(text.lower()):
        shapes += _AFTER_WORDS
    if "</" in text:
        shapes += _IN_XML
    if b"000000000" in data.translate(_AS_DIGIT, b" -"):
        shapes += _NUMBERS
    return shapes


def replace_secrets(text: str, replacement: Callable[[str], str]) -> str:
    """The text, with each secret that its shape or the name before it gives away replaced."""
    if not (shapes := _likely_shapes(text)):
        return text
    spans = [
        found.span(found.re.groups)
        for pattern, confirm in shapes
        for found in _compiled(pattern).finditer(text)
        if confirm is None or confirm(found)
    ]
    pieces, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done and not (end <= start + len(MASK) and text.startswith(MASK, start)):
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


def safe_prefix(text: str, length: int) -> str:
    """The start of a text, without its last word: `mask` would not know half of a secret."""
    start = text[:length].rstrip(_TOKEN_CHARACTERS).rstrip("0123456789 -")
    return start or mask(text[: 2 * length])[:length]


def masked(data: Data) -> Data:
    """A copy of JSON data, structs, dataclasses or named tuples, with each text masked."""
    return map_texts(data, mask)


def map_texts(data: Data, change: Callable[[str], str]) -> Data:
    """A copy of JSON data, structs, dataclasses or named tuples, with each text changed."""

    def changed(data: Any) -> Any:
        if isinstance(data, str):
            return data if (new := change(data)) == data else new  # an enum stays one
        if isinstance(data, msgspec.Struct):
            fields = {
                name: new
                for name, old in zip(data.__struct_fields__, astuple(data), strict=True)
                if old and type(old) is not int and (new := changed(old)) != old
            }
            return replace(data, **fields) if fields else data
        if isinstance(data, dict):
            return {changed(name): changed(value) for name, value in data.items()}
        if isinstance(data, list | tuple):
            return getattr(data, "_make", type(data))(map(changed, data))
        if names := getattr(data, "__dataclass_fields__", None):
            return type(data)(**{name: changed(getattr(data, name)) for name in names})
        return data

    return cast(Data, changed(data))
