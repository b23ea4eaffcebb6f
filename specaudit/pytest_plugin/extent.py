"""Whether a pytest run covers the whole project."""

import os
from collections.abc import Iterator
from glob import glob
from pathlib import Path

import pytest

_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def asks_for_every_test(run: pytest.Config) -> bool:
    """No option leaves a test out, and each test file is under one of the given paths."""
    if any(run.getoption(name, None) for name in _FILTERS):
        return False
    root = run.rootpath.resolve()
    given = [(run.invocation_params.dir / arg).resolve() for arg in run.args]
    suites = [suite for each in run.getini("testpaths") for suite in _expand(root, each)]
    return not any(True for suite in suites or [root] for _ in _left_out(suite, given, run))


def _expand(root: Path, pattern: str) -> list[Path]:
    return [(root / found).resolve() for found in glob(pattern, root_dir=root, recursive=True)]


def _left_out(path: Path, given: list[Path], run: pytest.Config) -> Iterator[Path]:
    if any(path.is_relative_to(each) for each in given):
        return
    if not os.path.isdir(path):
        if any(map(path.match, run.getini("python_files"))):
            yield path
    elif os.access(path, os.R_OK | os.X_OK) and not (path / "pyvenv.cfg").exists():
        for inner in path.iterdir():
            if not (inner.is_symlink() or any(map(inner.match, run.getini("norecursedirs")))):
                yield from _left_out(inner, given, run)
