"""What a person sees."""

import itertools
import os
import pty
import re
import subprocess

import pytest

from specaudit.rules import RULES
from tests.support import CASES, COMMAND, SAMPLES, line, run, write_journal

pytestmark = pytest.mark.slow

CAPTURE = line("register", effect="capture", class_="irreversible")


def report(tmp_path, events, *options):
    write_journal(tmp_path / "run.jsonl", events)
    return run("check", "run.jsonl", *options, cwd=tmp_path).stdout


def test_a_finding_is_a_short_proof():
    result = run("check", "incident-stale-override.jsonl", cwd=SAMPLES)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.splitlines() == [
        "harm[aborted-read]: B was kept, but it read a value that A wrote and A was rolled back",
        "  --> incident-stale-override.jsonl:4 (unit plan-1)",
        "   3 │ A  write     scratch/config.override = v2   A wrote it",
        "   4 │ B  read      scratch/config.override = v2   seen here, 2.0 s later",
        "   9 │ A  rollback                                 taken back here",
        "  re-derive: B (3 lines, 15 s, cost 1,800), then C (2 lines, 18 s, cost 700), "
        "which read B's scratch/plan",
        "  fix: roll B back and fork it again before the merge, or buffer A's writes until it wins",
        "",
        f"fail: {len(RULES)} rules found 1 harm in 10 events",
        "checked: 1 unit, 3 branches; no calls; 2 writes, 2 reads; 1 fork without `reach`",
    ]


def test_a_clean_run_from_standard_input_says_what_was_checked():
    result = run("check", "-", input=(SAMPLES / "clean-run.jsonl").read_text())
    assert result.returncode == 0
    verdict, checked = result.stdout.splitlines()
    assert verdict == f"pass: {len(RULES)} rules found nothing in 23 events"
    assert "hold_seat 4" in checked


def test_findings_of_one_intent_share_a_block_with_the_harm_first():
    text = run("check", SAMPLES / "incident-duplicate-notice.jsonl").stdout
    assert text.count("-->") == 1
    assert re.findall(r"^ *(?:\w+\[[\w-]+\]|fix: \w+ \w+)", text, re.MULTILINE) == [
        "harm[duplicate-effect]",
        "  fix: send every",
        "  hazard[branch-scoped-key]",
        "    fix: leave the",
        "  hazard[branch-scoped-key]",
        "    fix: the same",
        "  hazard[unsafe-compensator]",
        "    fix: give it",
    ]


def test_harm_comes_before_an_earlier_hazard():
    text = run("check", CASES / "missing-key.jsonl", CASES / "never-rolled-back.jsonl").stdout
    assert text.index("harm[leaked-write]") < text.index("hazard[missing-key]")


@pytest.mark.parametrize(
    ("intents", "count"), [(1, "(9,999 times"), (5000, "and: 4,997 more duplicate-effect")]
)
def test_a_repeated_fault_is_folded(tmp_path, intents, count):
    calls = [line("effect", effect="capture", intent=f"pay-{n % intents}") for n in range(10_000)]
    text = report(tmp_path, [CAPTURE, *calls])
    assert len(text.splitlines()) < 30
    assert count in text
    assert ("\nand: " in text) == (intents > 1)


def test_args_are_named_without_their_values_unless_asked_for(tmp_path):
    call = line("effect", effect="capture", args={"card": "4242", "order": "o-7"})
    assert not re.search(
        "4242|o-7", report(tmp_path, [CAPTURE, call | {"outcome": "unknown"}, call])
    )
    assert 'card="4242"' in run("check", "run.jsonl", "--show-args", cwd=tmp_path).stdout
    (tmp_path / "specaudit.toml").write_text('[effects.capture]\nidentity = ["order"]\n')
    assert '{order="o-7", card}' in run("check", "run.jsonl", cwd=tmp_path).stdout


def test_the_code_the_origin_and_the_blind_spots_are_shown(tmp_path):
    call = line("effect", effect="capture", intent="pay", at="app.py:7", origin="node pay, resumed")
    text = report(tmp_path, [line("journal", version=1, blind_spots=["raw HTTP"]), call, call])
    assert "at app.py:7" in text
    assert "in node pay, resumed" in text
    assert text.endswith("blind spot: raw HTTP\n")


@pytest.mark.parametrize("form", ["text", "concise"])
def test_journal_text_stays_text(tmp_path, form):
    name = "[bold]user:id:42\x1b[2J\n::error::x\u202e##[y]"
    events = [
        line("fork", unit=name, branches=[name]),
        line("write", branch=name, resource=name, version=name, at=name, origin=name),
        line("merge", unit=name, winners=[]),
        line(name),
    ]
    text = report(tmp_path, events, "--format", form)
    assert "[bold]user:id:42\\x1b[2J\\n" in text
    assert not re.search(r"[\x1b\u202e]|^\s*::|##\[", text, re.MULTILINE)


def test_a_terminal_gets_colour_and_a_progress_bar_for_long_work():
    controller, terminal = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "check", "-"],
        stdin=subprocess.PIPE,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    os.set_blocking(controller, False)
    shown = b""
    process.stdin.write((SAMPLES / "incident-stale-override.jsonl").read_bytes())
    for _ in range(100_000):  # the journal goes on until the bar is up
        process.stdin.write(b" " * 4095 + b"\n")
        shown += _available(controller)
        if b"auditing" in shown:
            break
    process.stdin.close()
    while process.poll() is None:
        shown += _available(controller)
    shown += _available(controller)
    os.close(controller)
    assert b"auditing" in shown
    assert b"\x1b[1;31mharm[aborted-read]" in shown


def _available(descriptor):
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:
        return b""


def test_a_crash_of_our_own_exits_2_with_no_traceback(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import specaudit.graph.builder as b\nb.settle_fates = lambda graph: 1 / 0\n"
    )
    result = run(
        "check", SAMPLES / "clean-run.jsonl", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert "ZeroDivisionError" in result.stderr
    assert "Traceback" not in result.stderr


def relay(*names):
    """Each branch reads what the one before it wrote, and the first one loses."""
    events = [line("fork", unit="u", branches=names)]
    for writer, reader in itertools.pairwise(names):
        events += [
            line(t, branch=b, resource=writer) for t, b in (("write", writer), ("read", reader))
        ]
    return events


def test_the_chain_from_the_lost_write_to_the_last_reader(tmp_path):
    end = [line("rollback", branch="A"), line("merge", unit="u", winners=list("BCD"))]
    assert (
        "  chain: the lost write → B read A (line 3) → C read B (line 5) → D read C (line 7)\n"
        in report(tmp_path, [*relay(*"ABCD"), *end])
    )


def test_branches_that_read_each_other_are_run_together(tmp_path):
    back = [line("write", branch="C", resource="C"), line("read", branch="B", resource="C")]
    end = [line("rollback", branch="A"), line("merge", unit="u", winners=list("BC"))]
    text = report(tmp_path, [*relay(*"ABC"), *back, *end])
    assert "re-derive: B (3 lines) and C (2 lines) together, as they read each other\n" in text


@pytest.mark.parametrize(
    ("classed", "ending"),
    [
        ([], "; no call was judged, for lack of a class"),
        (["mail"], "; 1 call went unjudged, for lack of a class"),
        (["mail", "charge"], " events"),
    ],
)
def test_the_verdict_on_a_slice_says_what_was_not_judged(tmp_path, classed, ending):
    events = [{"type": "register", "effect": name, "class": "irreversible"} for name in classed]
    events += [{"type": "effect", "effect": e, "intent": "o1", "ts": 0} for e in ("mail", "charge")]
    write_journal(tmp_path / "tail.jsonl", events)
    verdict = run("check", tmp_path / "tail.jsonl", "--live", "1m").stdout.splitlines()[0]
    assert verdict.startswith("pass:")
    assert verdict.endswith(ending)
