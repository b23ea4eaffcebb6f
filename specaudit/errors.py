"""The ways in which an audit can fail to cover everything."""

from collections.abc import Iterable

from msgspec import Struct


class Problem(Struct, frozen=True):
    """Input that could not be audited. No setting hides one."""

    file: str
    line: int | None
    message: str

    @property
    def place(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class UsageError(ValueError):
    """The request itself is wrong: an option, a name or the configuration."""


class BadLineError(ValueError):
    """A line makes no sense. It is skipped, and the rest is still audited."""


class RefusedError(BadLineError):
    """A line is past a stated limit, or of a later format. Nothing after it is read."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that names the nearest known name, or nothing if none is near."""
    import difflib

    nearest = difflib.get_close_matches(name[:200], known, n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""
