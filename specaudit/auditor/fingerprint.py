"""What makes two findings the same kind of fault, in one run or across recordings."""

import hashlib
import re
from functools import lru_cache

_VARYING = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[^\W_]*\d[^\W_]*", re.I)


def subject(effect: str | None, resource: str | None, unit: str | None) -> str:
    """What a finding is about: its effect, else the pattern of its resource or its unit."""
    return effect if effect is not None else _VARYING.sub("*", resource or unit or "")


def fingerprint(rule: str, effect: str | None, resource: str | None, unit: str | None) -> str:
    return _digest(rule, subject(effect, resource, unit))


@lru_cache(maxsize=4096)
def _digest(rule: str, about: str) -> str:
    return hashlib.sha256(f"{rule}\0{about}".encode()).hexdigest()[:16]
