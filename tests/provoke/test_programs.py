"""Whole sweeps of faulty and correct programs, with the service's ledger as the truth."""

import re
from pathlib import Path

import pytest

from tests.provoke.corpus.world import serving
from tests.provoke.support import HERE, programs, provoke, replayed, run_pytest, tried

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

# The rule and the kind of fault that each faulty app is caught by, and the reason that is given.
APPS = {
    "aiohttp_saga": ("duplicate-effect", "timeout", "the key is made inside the retried function"),
    "batch_notify": ("duplicate-effect", "503", "with no key"),
    "fallback_sms": ("duplicate-effect", "timeout", "the fallback runs although"),
    "httpx_race": ("duplicate-effect", "slow", "each task acts before one has won"),
    "langgraph_resume": ("duplicate-effect", "crash", "the next start sends it again"),
    "langgraph_retry": ("duplicate-effect", "timeout", "with no key"),
    "openai_agent": ("duplicate-effect", "timeout", "the model asks for it again, with no key"),
    "pydantic_agent": ("duplicate-effect", "timeout", "the model asks for it again, under a new"),
    "shared_override": ("aborted-read", "slow", "it reads what"),
    "stripe_loop": ("duplicate-effect", "reset*3", "the outer retry makes a new one"),
    "tenacity_key": ("duplicate-effect", "timeout", "the key is made inside the retried function"),
    "urllib3_retry": ("duplicate-effect", "timeout", "urllib3 sends it again by itself"),
    "urllib_ticket": ("duplicate-effect", "timeout", "the service ignores the key"),
}
NEED_A_PROCESS = {
    "bad_marked_done_after_sending": "plain.py",
    "ok_key_saved_before_sending": "plain.py",
    "bad_child_is_started_again": "plain.py",
    "bad_outbox": "shops.py",
    "bad_key_of_the_process": "operations.py",
    "bad_checkpoint_between_two_effects": "operations.py",
    "ok_context_manager": "operations.py",
    "bad_cursor_saved_at_the_end": "shops.py",
    "bad_row_appended_again_after_a_crash": "updates.py",
    "ok_row_for_each_start": "updates.py",
}


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.mark.parametrize("app", APPS)
def test_a_faulty_app_fails_by_the_sixth_run(app, server):
    report = provoke(server, HERE / "apps" / f"{app}.py", "faulty")

    rule, kind, reason = APPS[app]
    finding = report["findings"][0]
    assert (report["status"], finding["rule"], finding["fault"].split()[0]) == (1, rule, kind)
    assert reason in finding["message"]
    assert "harm" in [trial["outcome"] for trial in tried(report)[:6]]
    assert server.saw_harm()


@pytest.mark.parametrize("app", APPS)
def test_a_fixed_app_passes(app, server):
    report = provoke(server, HERE / "apps" / f"{app}.py", "fixed")

    assert (report["status"], report["findings"], report["errors"]) == (0, [], [])
    assert tried(report)


SUITE = """
import runpy, sys, pytest
sys.argv = ["", "", {url!r}]
PROGRAMS = runpy.run_path({path!r})

@pytest.fixture(autouse=True)
def afresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MAIL_PORT", "{mail_port}")
    PROGRAMS["post"]("/_reset")

@pytest.mark.parametrize("name", {names!r})
def test(name):
    PROGRAMS[name]()
"""


@pytest.mark.parametrize(
    "module", ["plain.py", "shops.py", "operations.py", "graphs.py", "updates.py"]
)
def test_the_corpus(module, server):
    """As tests, since a run then costs no new process."""
    names = [name for name in programs(module) if name not in NEED_A_PROCESS]
    path = str(HERE / "corpus" / module)
    given = {"url": server.url, "mail_port": server.mail_port}
    Path("test_all.py").write_text(SUITE.format(path=path, names=names, **given))

    result = run_pytest("--specaudit-disposable=127.0.0.1")

    failed = re.findall(r"(?m)^FAILED test_all.py::test\[(\w+)] - harm", result.stdout)
    assert failed == [name for name in names if name.startswith("bad_")], result.stdout
    assert f"{len(failed)} failed, {len(names) - len(failed)} passed" in result.stdout
    assert "\nerror:" not in result.stdout


@pytest.mark.parametrize("name", NEED_A_PROCESS)
def test_crashes_and_children(name, server):
    report = provoke(server, HERE / "corpus" / NEED_A_PROCESS[name], name)

    is_faulty = name.startswith("bad_")
    assert (report["status"], report["errors"]) == (is_faulty, [])
    assert server.saw_harm() or not is_faulty or "_row_" in name  # no service sees a row


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bad_slack", "slack_sdk sends it again by itself, with no key"),
        ("bad_sqs", "sends it again by itself, with no key"),
        ("ok_stripe", None),
    ],
)
def test_service_sdks_with_their_default_settings(name, reason, server):
    report = provoke(server, HERE / "corpus" / "libraries.py", name)

    assert (report["status"], server.saw_harm()) == (reason is not None,) * 2
    assert [reason in each["message"] for each in report["findings"]] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bad_read_add_and_write", "the second try reads what the first wrote"),
        ("bad_new_url_in_each_attempt", "its URL is new in each attempt"),
        ("bad_tasks_are_gathered_again", "the program sends it again"),
    ],
)
def test_a_finding_says_why_the_call_is_repeated(name, reason, server):
    report = provoke(server, HERE / "corpus" / "updates.py", name)

    assert reason in report["findings"][0]["message"]
    assert server.saw_harm()


@pytest.mark.parametrize(
    "name", ["bad_hedge", "bad_retry_inside_the_fallback", "bad_saga_undoes_only_the_last_step"]
)
def test_the_replay_command_gives_the_finding_again(name, server):
    finding = provoke(server, HERE / "corpus" / "plain.py", name)["findings"][0]

    report = replayed(finding)

    assert [trial["fault"] for trial in report["trials"]] == [finding["fault"]]
    assert finding["message"] in [each["message"] for each in report["findings"]]
