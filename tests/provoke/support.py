"""Runs `specaudit provoke` on a program beside the service that counts what it did."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import program, run

HERE = Path(__file__).parent


def provoke(server, *command, options=(), cwd=None):
    """The JSON report, with the exit `status`. Each run starts with no files and no ledger."""
    reset = f"rm -rf ./*; {program('curl')} -sf --noproxy '*' -XPOST {server.url}/_reset"
    options = ["--disposable", "127.0.0.1", "--reset", reset, *options]
    environment = os.environ | {"MAIL_PORT": str(server.mail_port)}
    return report_of(*options, "--", *command, server.url, env=environment, cwd=cwd)


def report_of(*args, **options):
    result = run("provoke", "--format", "json", *args, timeout=900, **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout) | {"status": result.returncode}


def replayed(finding, **options):
    return report_of(*shlex.split(finding["replay"])[2:], **options)


def run_pytest(*args):
    command = [sys.executable, "-m", "pytest", "--specaudit-provoke", "-rf", *args]
    # Where either variable is set, pytest repeats each whole failure in its summary.
    environment = {k: v for k, v in os.environ.items() if k not in ("CI", "BUILD_NUMBER")}
    return subprocess.run(
        command, capture_output=True, text=True, env=environment | {"COLUMNS": "200"}, check=False
    )


def programs(module):
    """The names of a corpus module's programs."""
    lines = (HERE / "corpus" / module).read_text().splitlines()
    return [
        line[4:].partition("(")[0] for line in lines if line.startswith(("def bad_", "def ok_"))
    ]


def tried(report):
    return [trial for trial in report.get("trials", ()) if trial["outcome"] != "not tried"]
