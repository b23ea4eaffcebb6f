"""One shop agent in three real frameworks, with a scripted model. It writes its spans to files.

Run it as `python otlp_apps.py FRAMEWORK`: tracing is set up once for a whole process.
"""

import asyncio
import contextlib
import json
import os
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

MAIL = ("mail", {"to": "a@example.test"})
CHARGE = ("charge", {"order": "o1"})
# For each scenario, the model's replies in each run of the job. None is an outage.
SCENARIOS = {
    "healthy": [[[MAIL, CHARGE], "done"]],
    "nothing-called": [["done"]],
    "bad-args": [[[("charge", {})], [("charge", {})], [CHARGE], "done"]],
    "unrelated-requests": [[[MAIL], "done"], [[MAIL], "done"]],
    "twice-in-one-turn": [[[MAIL, MAIL], "done"]],
    "job-retry": [[[MAIL], None], [[MAIL], "done"]],
}
replies, received = [], []


def mail(to: str) -> str:
    """Send a mail."""
    received.append("mail")
    return "sent"


def charge(order: str) -> str:
    """Charge an order."""
    received.append("charge")
    return "charged"


class ChatCompletions(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        reply = replies.pop(0)
        message = {"role": "assistant", "content": reply}
        if isinstance(reply, list):
            functions = [{"name": name, "arguments": json.dumps(args)} for name, args in reply]
            calls = [{"id": uuid.uuid4().hex, "type": "function", "function": f} for f in functions]
            message = {"role": "assistant", "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        body = {"id": "r", "object": "chat.completion", "created": 1, "model": "m"}
        self.send_response(200 if reply else 400)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body | {"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


def openai_client():
    from openai import AsyncOpenAI

    server = HTTPServer(("127.0.0.1", 0), ChatCompletions)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return AsyncOpenAI(base_url=f"http://127.0.0.1:{server.server_port}/v1", api_key="dummy")


def openai_agents():
    import agents
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    agents.set_trace_processors([])  # nothing goes to OpenAI
    OpenAIAgentsInstrumentor().instrument()
    model = agents.OpenAIChatCompletionsModel("m", openai_client())
    tools = [agents.function_tool(mail), agents.function_tool(charge)]
    return lambda prompt: agents.Runner.run(agents.Agent("shop", model=model, tools=tools), prompt)


def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all()
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=openai_client()))
    return Agent(model, tools=[mail, charge], retries=2).run


def google_adk():
    os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = "gen_ai_latest_experimental"
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_ONLY"
    from google.adk.agents import LlmAgent
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import InMemoryRunner
    from google.genai.types import Content, Part

    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            if (reply := replies.pop(0)) is None:
                raise ConnectionError
            parts = [Part(text="done")]
            if isinstance(reply, list):
                parts = [Part.from_function_call(name=name, args=args) for name, args in reply]
            yield LlmResponse(content=Content(role="model", parts=parts))

    runner = InMemoryRunner(LlmAgent(name="shop", model=Scripted(model="m"), tools=[mail, charge]))
    return lambda prompt: runner.run_debug(prompt, session_id=str(uuid.uuid4()), quiet=True)


async def main(framework):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    run = globals()[framework]()
    for name, runs in SCENARIOS.items():
        exporter.clear()
        received.clear()
        for script in runs:
            replies[:] = script
            with contextlib.suppress(*[Exception] * (None in script)):
                await run("Handle order o1.")
        Path(f"{name}.json").write_text(
            "\n".join(s.to_json() for s in exporter.get_finished_spans())
        )
        Path(f"{name}.received").write_text(" ".join(sorted(received)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
