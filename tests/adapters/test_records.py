"""Recordings from real frameworks, each with a model-labelled verdict in `manifest.json`.

A case's policy gives little but each tool's class. `truth` says what the service received.
"""

import json
import shutil
from pathlib import Path

import pytest

import specaudit

RECORDS = Path(__file__).parents[1] / "records"
CASES = json.loads((RECORDS / "manifest.json").read_text())
HELD_BACK = {
    "openai-agents/guardrail-after-effect",
    "openai-agents/guardrail-before-effect",
    "openai-agents/job-retry",
    "pydantic-ai/approval-raised-in-tool",
    "pydantic-ai/same-mail-in-one-request",
    "google-adk/healthy",
    "google-adk/approval",
    "google-adk/rewind",
    "google-adk/retry-plugin",
    "google-adk/no-args-healthy",
    "google-adk/no-args-job-retry",
    "google-adk/legacy-confirmation-rerun",
    "crewai/guardrail-retry",
    "strands/timeout-model-retry",
    "ms-agent-framework/resume-twice",
    "dbos/healthy",
    "dbos/step-retry",
    "mcp/client-retry",
    "mcp/client-timeout-no-retry",
    "vercel-ai/v5-timeout-model-retry",
    "langfuse/interrupt-rerun",
    "langfuse/timeout-model-retry",
    "openllmetry/timeout-model-retry",
    "openinference-langchain/redacted-timeout-model-retry",
    "openinference-langchain/cut-attributes-interrupt-rerun",
    "openinference-langchain/http-client-retry",
    "langsmith/built-timeout-model-retry",
    "mlflow/built-timeout-model-retry",
    "otel-genai/built-cut-args",
    "temporal/saga-forgets-car",
    "temporal/long-history-first-page",
    "temporal/workflow-retry-external-storage",
    "temporal/nan-in-args",
    "temporal/built-go-encrypted-marker",
    "langgraph-sqlite/durability-exit",
    "langgraph-sqlite/overwrite",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_a_recording_gets_its_verdict(case, request):
    if case["case"] in HELD_BACK:
        request.applymarker(pytest.mark.xfail(reason="not read rightly yet"))
    # A copy, since SQLite may leave files beside a database that it opens.
    folder = shutil.copytree(RECORDS / case["case"], "case")
    files = sorted(file for file in Path(folder).iterdir() if file.suffix != ".toml")
    result = specaudit.audit(files, config=RECORDS / case["config"], source_format=case["from"])
    said = [*(finding.message for finding in result.findings), *map(str, result.errors)]
    allowed = ("fail", "error") if case["want"] == "not-pass" else (case["want"],)
    assert result.verdict in allowed, (case["truth"], said)
    if result.verdict == "fail":
        assert case["effect"] in {finding.effect for finding in result.findings}, said
