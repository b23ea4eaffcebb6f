"""The same LangGraph apps, seen only through OpenInference's spans; and GenAI's conventions."""

import contextlib
import json
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from tests.adapters.agents import POLICY, World
from tests.adapters.patterns import FAULTY, HEALTHY
from tests.adapters.support import audit, errors, rules

# A thread of the app's own loses the trace's context.
UNTRACEABLE = ("effect_on_a_pool_thread", "effect_on_a_plain_thread")
pytestmark = pytest.mark.slow


@pytest.fixture
def provider():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def check(policy=POLICY):
        with Path("spans.jsonl").open("w") as file:
            for span in exporter.get_finished_spans():
                file.write(json.dumps(MessageToDict(encode_spans([span]))) + "\n")
        Path("console.json").write_text(
            "\n".join(s.to_json() for s in exporter.get_finished_spans())
        )
        result, printed = (
            audit("spans.jsonl", "otlp", policy),
            audit("console.json", "otlp", policy),
        )
        assert [f.message for f in printed.findings] == [f.message for f in result.findings]
        return result

    provider.check = check
    return provider


def traced(provider, app):
    LangChainInstrumentor().instrument(tracer_provider=provider)
    try:
        app(World())
    finally:
        LangChainInstrumentor().uninstrument()
    return provider.check(POLICY.replace("[429]", '["RateLimitedError"]\ninterrupts = "before"'))


@pytest.mark.parametrize("name", [name for name in FAULTY if name not in UNTRACEABLE])
def test_each_surplus_call_is_one_finding(provider, name):
    app, _, surplus = FAULTY[name]
    assert rules(traced(provider, app)) == {"duplicate-effect": surplus}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_app_passes(provider, name):
    assert rules(traced(provider, HEALTHY[name][0])) == {}


def test_a_tool_span_that_lost_its_context_is_a_blind_spot(provider):
    result = traced(provider, FAULTY[UNTRACEABLE[0]][0])
    assert any("no parent and no session" in spot for spot in result.summary.blind_spots)


class Agent:
    """Makes spans as the GenAI conventions describe them."""

    def __init__(self, provider):
        self.span = provider.get_tracer("agent").start_as_current_span

    def run(self, name="invoke_agent", **attributes):
        return self.span(name, attributes={"gen_ai.conversation.id": "c1", **attributes})

    @contextlib.contextmanager
    def tool(self, name, call_id=None, kind=SpanKind.INTERNAL, **args):
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        attributes |= {"gen_ai.tool.call.id": call_id} if call_id else {}
        attributes |= {"gen_ai.tool.call.arguments": json.dumps(args)} if args else {}
        with (
            contextlib.suppress(TimeoutError),
            self.span(f"execute_tool {name}", kind=kind, attributes=attributes),
        ):
            yield

    def call(self, *args, fails=False, **kwargs):
        with self.tool(*args, **kwargs):
            if fails:
                raise TimeoutError


def test_genai_spans_of_a_retry_and_of_a_second_request(provider):
    agent = Agent(provider)
    with agent.run():
        agent.call("mail", "c1", to="a", fails=True)
        agent.call("mail", "c2", to="a")
    with agent.run():
        agent.call("mail", "c3", to="a")
    [finding] = provider.check().findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "session c1" in finding.primary.origin
    assert "retry" in finding.message


def test_an_agent_run_that_failed_is_forgotten_by_its_retry(provider):
    agent = Agent(provider)
    with contextlib.suppress(RuntimeError), agent.run():
        agent.call("mail", "c1", to="a")
        raise RuntimeError
    with agent.run():
        agent.call("mail", "c2", to="a")
    assert rules(provider.check()) == {"duplicate-effect": 1}


@pytest.mark.parametrize(("sends", "expected"), [(1, {}), (2, {"duplicate-effect": 1})])
def test_the_tool_client_and_server_spans_of_an_mcp_call_count_once(provider, sends, expected):
    agent = Agent(provider)
    with agent.run(), agent.tool("mail", "c1", to="a"):
        for _ in range(sends):
            with agent.tool("mail", kind=SpanKind.CLIENT):
                agent.call("mail", kind=SpanKind.SERVER)
    assert rules(provider.check()) == expected


def test_spans_without_arguments_go_by_call_id_and_say_so(provider):
    agent = Agent(provider)
    with agent.run():
        agent.call("mail", "c1", fails=True)
        agent.call("mail", "c1")
        agent.call("mail", "c2")
    assert rules(provider.check()) == {"duplicate-effect": 1}
    by_args = POLICY.replace("[effects.mail]", '[effects.mail]\nidentity = ["to"]')
    assert "holds no arguments" in errors(provider.check(by_args))


def test_any_spans_can_be_candidates(provider):
    agent = Agent(provider)
    with agent.run(**{"output.value": '{"best": "B"}'}):
        for name in "AB":
            with agent.span("draft", attributes={"input.value": json.dumps({"name": name})}):
                agent.call("mail", name, to=name)
    policy = POLICY + '[speculation.draft]\nbranch = "{input.name}"\nwinner = "{result.best}"'
    result = provider.check(policy)
    assert rules(result) == {"irreversible-effect": 2, "orphaned-effect": 1}
    assert [f.branch for f in result.findings if f.rule == "orphaned-effect"] == ["A"]


def test_a_trace_belongs_to_its_outermost_conversation(provider):
    agent = Agent(provider)
    with agent.run():
        with agent.run(**{"gen_ai.conversation.id": "sub-agent"}):
            pass
        agent.call("mail", "c1", to="a", fails=True)
    with agent.run():
        agent.call("mail", "c2", to="a")
    assert rules(provider.check()) == {"duplicate-effect": 1}


def test_conversations_under_one_span_are_kept_apart(provider):
    agent = Agent(provider)
    with agent.span("nightly job"):
        for name in ("c1", "c2"):
            with agent.run(**{"gen_ai.conversation.id": name}):
                agent.call("mail", name, to="a", fails=True)
    assert rules(provider.check()) == {}
    with agent.run(**{"gen_ai.conversation.id": "c2"}):
        agent.call("mail", "again", to="a")
    [finding] = provider.check().findings
    assert "session c2" in finding.primary.origin


def test_candidates_with_conversations_of_their_own_stay_rivals(provider):
    agent = Agent(provider)
    with agent.span("choose"):
        for name in "AB":
            with agent.run("draft", **{"gen_ai.conversation.id": name}):
                agent.call("mail", name, to=name)
    result = provider.check(POLICY + '[speculation.draft]\nwinner = "first-completed"')
    assert rules(result) == {"irreversible-effect": 2, "orphaned-effect": 1}
