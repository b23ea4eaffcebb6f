import ast
import subprocess
import sys
from pathlib import Path

import specaudit


def test_each_name_that_type_checkers_see_can_be_imported():
    stub = ast.parse(Path(specaudit.__file__).with_suffix(".pyi").read_text())
    names = [a.name for node in stub.body if isinstance(node, ast.ImportFrom) for a in node.names]
    assert sorted(names) == specaudit.__all__
    assert [getattr(specaudit, name).__name__ for name in names] == names


def test_importing_the_package_loads_nothing_else():
    code = "import specaudit, sys; print([m for m in sys.modules if m.startswith('specaudit.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
