"""Live runs of real agent frameworks, healthy and faulty."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.adapters.support import audit, rules

pytestmark = pytest.mark.slow

POLICY = '[effects.mail]\nclass = "irreversible"\n[effects.charge]\nclass = "irreversible"\n'


@pytest.fixture(scope="module", params=["openai_agents", "pydantic_ai", "google_adk"])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    app = Path(__file__).with_name("otlp_apps.py")
    switches = ("OTEL_", "OPENAI_")  # which may turn tracing off, or send it elsewhere
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(switches)
    }
    # -P keeps this folder, whose agents.py would hide OpenAI's, off the path.
    subprocess.run(
        [sys.executable, "-P", app, request.param], cwd=folder, env=environment, check=True
    )
    return folder


@pytest.mark.parametrize(
    ("scenario", "received", "rule", "cause"),
    [
        ("healthy", "charge mail", None, None),
        ("nothing-called", "", None, None),
        ("bad-args", "charge", None, None),
        ("unrelated-requests", "mail mail", None, None),
        ("twice-in-one-turn", "mail mail", "repeated-effect", "twice in one turn"),
        ("job-retry", "mail mail", "duplicate-effect", "failed"),
    ],
)
def test_a_live_run_gets_its_verdict(runs, scenario, received, rule, cause):
    assert (runs / f"{scenario}.received").read_text() == received
    result = audit(runs / f"{scenario}.json", "otlp", POLICY)
    assert rules(result) == ({rule: 1} if rule else {})
    assert all(cause in finding.message for finding in result.findings)
