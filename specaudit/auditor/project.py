"""The repository that an audit runs in."""

import os
from pathlib import Path

from specaudit.journal.files import display_name


def repository_root(start: Path) -> Path | None:
    """The nearest folder, from `start` upwards, that git manages."""
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), None)


def short_name(path: Path) -> str:
    """A file as a report names it: from the working folder, if it is under that."""
    path = Path(os.path.abspath(path))
    here = Path.cwd()
    return display_name(str(path.relative_to(here) if path.is_relative_to(here) else path))
