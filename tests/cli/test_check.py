"""The command at its edges: pipes, disks, signals, colour, help and completion."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import specaudit
from specaudit import report
from specaudit.cli.app import COMMANDS
from specaudit.cli.output import write_output
from tests.faulty_journals import clean, duplicate, leak
from tests.support import COMMAND, line, program, run, write_journal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("project"),
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX pipes and limits"),
]


@pytest.fixture
def journal():
    return write_journal(Path("run.jsonl"), duplicate() + leak())


def into_a_closed_pipe(*args):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        return run("check", *args, capture_output=False, stdout=pipe, stderr=subprocess.PIPE)


@pytest.mark.parametrize("name", report.FORMATS)
def test_findings_exit_1_in_every_format_even_if_nobody_reads_them(name, journal):
    result = into_a_closed_pipe(journal, "--format", name)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize(("events", "status"), [(clean(), 0), ([line("oops")], 2)])
def test_a_closed_pipe_changes_no_other_status_and_costs_no_other_report(events, status):
    journal = write_journal(Path("run.jsonl"), events)
    assert into_a_closed_pipe(journal, "--format", "junit=out.xml").returncode == status
    assert Path("out.xml").read_text().endswith("</testsuites>\n")


@pytest.mark.parametrize(
    "options", [("-o", "old.json"), ("--baseline", "old.json", "--update-baseline")]
)
def test_a_full_disk_exits_2_and_leaves_the_old_file(options, journal):
    import resource

    old = '{"version": 1, "faults": []}'
    Path("old.json").write_text(old)
    result = run(
        "check",
        journal,
        *options,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert (result.returncode, "cannot write old.json" in result.stderr) == (2, True)
    assert Path("old.json").read_text() == old
    assert sorted(os.listdir()) == ["old.json", "run.jsonl"]


def test_ctrl_c_in_mid_write_leaves_the_old_file():
    def pieces():
        yield from ["new\n"] * 10_000
        signal.raise_signal(signal.SIGINT)

    Path("report").write_text("old")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        write_output(pieces(), Path("report"))
    signal.signal(signal.SIGINT, handler)
    assert (os.listdir(), Path("report").read_text()) == (["report"], "old")


def test_ctrl_c_in_mid_audit_exits_130_and_writes_nothing():
    os.mkfifo("run.jsonl")
    options = ["-o", "report", "--baseline", "baseline", "--update-baseline"]
    with subprocess.Popen(
        [*COMMAND, "check", "run.jsonl", *options],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        with open("run.jsonl", "w"):  # returns once the command is reading
            process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, os.listdir()) == (130, ["run.jsonl"])


def test_an_unwritable_report_exits_2_and_the_others_are_still_written(journal):
    result = run("check", journal, "--format", "sarif=run.jsonl/out", "--format", "json=out.json")
    assert (result.returncode, "cannot write run.jsonl/out" in result.stderr) == (2, True)
    assert "harm[leaked-write]" in result.stdout
    assert Path("out.json").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--format", "json", "--format", "sarif"), "both go to standard output"),
        (("--format", "json=out", "--format", "sarif=./out"), "both go to"),
        (("--format", "json="), "needs a file"),
        (("--format", "sarf"), "did you mean 'sarif'"),
        (("--format", "json=run.jsonl"), "one of the inputs"),
        (("-o", "specaudit.toml"), "one of the inputs"),
        (("-o", "new", "--baseline", "new", "--update-baseline"), "one of the inputs"),
    ],
)
def test_a_report_never_lands_on_another_file_of_the_run(options, cause, journal):
    Path("specaudit.toml").touch()
    before = {file: file.read_bytes() for file in Path().iterdir()}
    result = run("check", journal, *options)
    assert (result.returncode, cause in result.stderr) == (2, True)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_job_summary_keeps_what_the_step_already_wrote(journal, monkeypatch):
    Path("summary").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    run("check", journal, "--format", "markdown=summary")
    assert Path("summary").read_text(encoding="utf-8").startswith("earlier\n## specaudit: fail")


@pytest.mark.parametrize(
    ("env", "options", "coloured"),
    [
        ({}, (), False),
        ({"FORCE_COLOR": "1"}, (), True),
        ({"FORCE_COLOR": "0"}, (), False),
        ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, (), False),
        ({"FORCE_COLOR": "1"}, ("--color", "never"), False),
        ({"NO_COLOR": "1"}, ("--color", "always"), True),
    ],
)
def test_colour(env, options, coloured, journal):
    assert ("\x1b[" in run("check", journal, *options, env=os.environ | env).stdout) == coloured


@pytest.mark.parametrize("error", ["KeyError", "EOFError"])
def test_a_crash_of_our_own_exits_2(error, journal):
    crashing = f"""
import specaudit.cli, specaudit.auditor.gate
def crash(*_): raise {error}
specaudit.auditor.gate.Gate.apply = crash
specaudit.cli.main()
"""
    command = [sys.executable, "-c", crashing, "check", journal]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (2, "", False)


def test_version():
    assert run("--version").stdout == f"specaudit {specaudit.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_is_plain_and_has_an_example(command):
    shown = run(command, "--help", env=os.environ | {"GITHUB_ACTIONS": "true"}).stdout
    assert f"  specaudit {command} " in shown.partition("Example")[2]
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("che", "check"),
        ("check --update", "--update-baseline"),
        ("check --format sa", "sarif"),
        ("check --select abo", "aborted-read"),
    ],
)
def test_completion_in_bash(typed, offered):
    script = f"""
        source <(_SPECAUDIT_COMPLETE=source_bash specaudit)
        COMP_WORDS=(specaudit {typed}) COMP_CWORD={len(typed.split())}
        _specaudit_completion specaudit
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output([program("bash"), "-c", script], text=True) == f"{offered}\n"


@pytest.mark.parametrize("words", [["check"], ["plan"], ["trace", "--line", "2"]])
def test_a_format_may_be_named_in_any_letter_case(words):
    path = write_journal(Path("run.jsonl"), duplicate())
    assert run(*words, path, "--format", "JSON").stdout.startswith('{"version":1')


def test_a_list_of_required_effects_may_have_spaces():
    calls = [line("register", effect=name, class_="idempotent") for name in "ab"]
    calls += [line("effect", effect=name, intent="i", key=name) for name in "ab"]
    path = write_journal(Path("run.jsonl"), calls)
    assert run("check", path, "--require-effect", "a, b").returncode == 0
