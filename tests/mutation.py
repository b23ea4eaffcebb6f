"""Mutation testing of graph/ and rules/: `python -m tests.mutation FOLDER`. Needs mutmut.

mutmut passes over decorated functions, which every rule is, so it runs on a copy in which each
rule is registered by a plain call. Afterwards, `mutmut results` in FOLDER lists the survivors.
A pattern after FOLDER takes a sample: `"*[159]"` is three mutants in ten. Left out are the export,
whose tests are slow, and rule.py, which runs on import, before a mutant can be switched on.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

# The tests that audit in their own process, where a mutant can be switched on.
TESTS = [
    *(
        "cases.py",
        "wording.py",
        "rederive.py",
        "graph.py",
        "api.py",
        "choosing_rules.py",
        "fine_print.py",
    ),
    *(
        "reference_corners.py",
        "reference.py::test_the_auditor_agrees_with_the_model_on_random_journals",
    ),
    "manuals.py::test_the_failing_journal_fails_and_the_fixed_one_passes",
    "reader.py::test_a_bad_line_is_named_and_skipped",
]
SETTINGS = f"""
[tool.mutmut]
source_paths = ["specaudit"]
only_mutate = ["specaudit/graph/*", "specaudit/rules/*"]
do_not_mutate = ["specaudit/graph/export.py", "specaudit/rules/rule.py"]
also_copy = ["sample_journals"]
timeout_multiplier = 2.0
pytest_add_cli_args = ["-p", "no:cacheprovider", "-k", "not imports_no_framework"]
pytest_add_cli_args_test_selection = {[f"tests/test_{name}" for name in TESTS]}
"""


def main(folder):
    for name in ("specaudit", "tests", "sample_journals"):
        shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
    (folder / "pyproject.toml").write_text(SETTINGS)
    decorated = re.compile(r"^@(family\.rule\(.*\))\n(def (\w+))", re.MULTILINE)
    for module in (folder / "specaudit" / "rules").glob("*.py"):
        source = module.read_text()
        calls = [f"{call}({name})\n" for call, _, name in decorated.findall(source)]
        module.write_text(decorated.sub(r"\2", source) + "".join(calls))
    subprocess.run(["mutmut", "run", *sys.argv[2:]], cwd=folder, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
