"""Short names for values, the same for equal values."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

KEY_VARIABLE = "SPECAUDIT_KEY"
# The last form is the intent in a journal that release 0.1 converted.
DIGEST = re.compile(r"((?:sha256|hmac):[0-9a-f]{16}|(?<=args )[0-9a-f]{12})\b")
encode = msgspec.json.Encoder(order="sorted").encode


def as_text(value: Any) -> str:
    """Plain data as text. A number is its digits, so 5 and "5" are one name."""
    return value if isinstance(value, str) else encode(value).decode()


def encodable(string: str) -> str:
    """The text, with any lone surrogate spelled out: JSON encoders refuse them."""
    return string if string.isascii() else string.encode(errors="backslashreplace").decode()


def digest(value: Any) -> str:
    """A name for plain data or bytes that hides nothing: a short value can be guessed from it."""
    return f"sha256:{_hashlib().sha256(_bytes(value)).hexdigest()[:16]}"


def keyed_digest(value: Any) -> str:
    """A name for plain data or bytes that gives nothing away to those who lack the user's key."""
    state = _keyed().copy()
    state.update(value.encode(errors="surrogatepass") if type(value) is str else _bytes(value))
    return f"hmac:{state.hexdigest()}"


def key_id() -> str:
    """Tells keys apart. Keyed digests can be compared only where this is equal."""
    return keyed_digest(KEY_VARIABLE)[-8:]


def _bytes(value: Any) -> bytes | bytearray:
    if isinstance(value, str):
        return value.encode()
    return value if isinstance(value, (bytes, bytearray)) else encode(value)


@cache
def _hashlib() -> Any:
    import hashlib  # slow to load, and a journal's audit never needs it

    return hashlib


@cache
def _keyed() -> Any:
    blake2b = _hashlib().blake2b
    return blake2b(key=blake2b(digest_key()).digest(), digest_size=8)


@cache
def digest_key() -> bytes:
    """One key for all of a user's processes and runs, so that a resumed run's calls compare."""
    if not os.environ.get(KEY_VARIABLE):
        with suppress(OSError, RuntimeError):
            if stored := _stored_key():
                return stored
        # There is no home to keep it in, but child processes can still share it.
        os.environ[KEY_VARIABLE] = os.urandom(32).hex()
    return os.fsencode(os.environ[KEY_VARIABLE])


def _stored_key() -> bytes:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    path = Path(state, "specaudit", "key")
    if not (path.exists() and path.stat().st_size):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Processes may start at once. Each appends a line, and all go by the first.
        path.touch(0o600)
        with path.open("ab") as file:
            file.write(os.urandom(32).hex().encode() + b"\n")
    return path.read_bytes().partition(b"\n")[0].strip()
