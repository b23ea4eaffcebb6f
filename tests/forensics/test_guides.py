"""Every command in the guides, run in order in a shell. In what they print, `...` is any text."""

import re
import shlex
import subprocess

import pytest

from tests.support import COMMAND, ROOT, program


def transcript(guide):
    for block in re.findall(r"```console\n(.*?)```", guide.read_text(encoding="utf-8"), re.S):
        for typed, printed in re.findall(r"^\$ (.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", block, re.M):
            yield typed.replace("\n> ", "\n"), printed


@pytest.mark.parametrize("name", ["incident", "forensics"])
def test_guide(name, tmp_path):
    for folder in ("sample_journals", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    commands = list(transcript(ROOT / "docs" / f"{name}.md"))
    assert len(commands) > 5
    for typed, printed in commands:
        script = f'exec 2>&1; specaudit() {{ {shlex.join(COMMAND)} "$@"; }}\n{typed}'
        done = subprocess.run(
            [program("bash"), "-c", script],
            cwd=tmp_path,
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        pattern = ".*".join(map(re.escape, re.split(r"^\.\.\.\n|\.\.\.", printed, flags=re.M)))
        assert re.fullmatch(pattern, done.stdout, re.S), f"{typed}{done.stdout}"
