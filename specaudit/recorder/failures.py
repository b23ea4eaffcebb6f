"""What a policy's `failed_on` can name: an error's classes and HTTP status, never its message."""

import re


def errors_of(error: BaseException) -> tuple[str, ...]:
    """An exception's classes, its own first, and the HTTP status that it carries."""
    classes = [f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__[:-2]]
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "http_status", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return *classes, str(int(status))
    return tuple(classes)


def errors_in(message: str) -> tuple[str, ...]:
    """The exception class and HTTP status that an error's text starts with, or spells out."""
    head = message[:200]
    named = re.search(r"\b([A-Z]\w*)\(|\b([A-Z]\w*(?:Error|Exception))\b", head)
    status = re.search(r"(?i)(?:^|\b(?:http|status|code|error)\W{1,3})([45]\d\d)\b", head)
    return tuple(found[found.lastindex or 0] for found in (named, status) if found)
