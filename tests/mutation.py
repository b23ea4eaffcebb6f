"""Mutation testing of graph/ and rules/: `python -m tests.mutation FOLDER`. Needs mutmut.

mutmut passes over decorated functions, which every rule is, so it runs on a copy in which each
rule is registered by a plain call. Afterwards, `mutmut results` in FOLDER lists the survivors.
A pattern after FOLDER takes a sample: `"*[159]"` is three mutants in ten. Left out are the export,
whose tests are slow, and rule.py, which runs on import, before a mutant can be switched on.
"""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

# Most of these tests audit in their own process, where a mutant can be switched on.
TESTS = ["tests/graph", "tests/rules", "tests/ledger", "tests/plan"]
SETTINGS = f"""
[tool.pytest.ini_options]
markers = ["slow"]

[tool.mutmut]
source_paths = ["specaudit"]
only_mutate = ["specaudit/graph/*", "specaudit/rules/*"]
do_not_mutate = ["specaudit/graph/export.py", "specaudit/rules/rule.py"]
also_copy = ["sample_journals", "docs"]
timeout_multiplier = 2.0
pytest_add_cli_args = ["-p", "no:cacheprovider"]
pytest_add_cli_args_test_selection = {TESTS}
"""


def undecorated(source):
    """A module in which each decorator of a function is a call that follows the function."""
    module, body = ast.parse(source), []
    for node in module.body:
        body.append(node)
        while isinstance(node, ast.FunctionDef) and node.decorator_list:
            call = f"{node.name} = {ast.unparse(node.decorator_list.pop())}({node.name})"
            body += ast.parse(call).body
    return ast.unparse(ast.Module(body, []))


def main(folder):
    for name in ("specaudit", "tests", "sample_journals", "docs"):
        shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
    (folder / "pyproject.toml").write_text(SETTINGS)
    for module in (folder / "specaudit" / "rules").glob("*.py"):
        module.write_text(undecorated(module.read_text()))
    subprocess.run(["mutmut", "run", *sys.argv[2:]], cwd=folder, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
