"""Where a code host should show a finding: a path from the repository's root, and a line."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from specaudit.auditor import ProofLine
from specaudit.files import display_name, is_url, repository_root
from specaudit.redact import mask

_AT = re.compile(r"(?P<path>.{1,1000}?):0*(?P<line>[1-9]\d{0,8})(?::\d+)?(?: .*)?", re.ASCII)
_FROM_A_ROOT = re.compile(r"/|[A-Za-z]:/")


class Place(NamedTuple):
    path: str
    line: int


class Places:
    """Finds places, looking at the disk once for each file."""

    def __init__(self) -> None:
        here = Path.cwd()
        checkout = os.getenv("GITHUB_WORKSPACE") or os.getenv("CI_PROJECT_DIR")
        self._root = repository_root(here) or (Path(checkout).resolve() if checkout else here)
        self._files: dict[str, str] = {}
        self._code: dict[str, str | None] = {}

    def of(self, line: ProofLine) -> Place:
        """The code that acted if it is the project's, else the journal's own line."""
        at = _AT.fullmatch(mask(line.at or ""))
        if at and at["path"] not in self._code:
            self._code[at["path"]] = self._find_code(at["path"].replace("\\", "/"))
        if at and (path := self._code[at["path"]]):
            return Place(path, int(at["line"]))
        return self.in_file(line.file, line.line)

    def in_file(self, file: str, line: int | None = None) -> Place:
        if file not in self._files:
            self._files[file] = mask(file if is_url(file) else self._from_root(file) or file)
        return Place(self._files[file], line or 1)

    def _from_root(self, file: str) -> str | None:
        path = Path(os.path.realpath(file))
        if not path.is_relative_to(self._root):
            return None
        return display_name(path.relative_to(self._root).as_posix())

    def _find_code(self, file: str) -> str | None:
        parts = PurePosixPath(file).parts
        if (
            not file.isprintable()
            or file[0] == "<"
            or {"site-packages", "dist-packages"} & {*parts}
        ):
            return None
        if os.path.isfile(file):
            return self._from_root(file)
        if not _FROM_A_ROOT.match(file):
            return self._from_root(str(self._root / file))
        # Recorded in a container, or on another machine, where the checkout lay elsewhere.
        tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
        tail = next((tail for tail in tails if os.path.isfile(self._root / tail)), None)
        return tail and self._from_root(str(self._root / tail))
