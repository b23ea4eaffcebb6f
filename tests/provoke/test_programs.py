"""Whole sweeps of faulty and correct programs, with the service's ledger as the truth."""

import pytest

from tests.provoke.corpus.world import serving
from tests.provoke.support import HERE, programs, provoke, replayed, tried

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
# These leave no count too high. They leave part of a trip booked, or a seat that is paid for free.
UNCOUNTED = {"bad_saga_undoes_only_the_last_step", "bad_old_key_after_an_undo"}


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


@pytest.mark.parametrize("name", programs("plain.py"))
def test_the_corpus(name, server):
    report = provoke(server, HERE / "corpus" / "plain.py", name)

    is_faulty = name.startswith("bad_")
    assert (report["status"], report["errors"]) == (is_faulty, []), report["findings"]
    assert server.saw_harm() or not is_faulty or name in UNCOUNTED


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bad_slack", "slack_sdk sends it again by itself, with no key"),
        ("bad_sqs", "sends it again by itself, with no key"),
        ("ok_stripe", None),
        ("bad_effect_before_an_interrupt", "the node runs again from its start"),
        ("ok_task_before_an_interrupt", None),
    ],
)
def test_libraries_with_their_default_settings(name, reason, server):
    report = provoke(server, HERE / "corpus" / "libraries.py", name)

    assert (report["status"], server.saw_harm()) == (reason is not None,) * 2
    assert [reason in each["message"] for each in report["findings"]] == [True] * bool(reason)


@pytest.mark.parametrize(
    "name", ["bad_hedge", "bad_retry_inside_the_fallback", "bad_saga_undoes_only_the_last_step"]
)
def test_the_replay_command_gives_the_finding_again(name, server):
    finding = provoke(server, HERE / "corpus" / "plain.py", name)["findings"][0]

    report = replayed(finding)

    assert [trial["fault"] for trial in report["trials"]] == [finding["fault"]]
    assert finding["message"] in [each["message"] for each in report["findings"]]
