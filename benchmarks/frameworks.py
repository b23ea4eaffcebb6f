"""What the recorder adds to a tool call, and what each adapter costs as a record grows.

Run it with `python -m benchmarks.frameworks`. It needs the `test` extra.
"""

import base64
import json
import operator
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TypedDict

import specaudit
from benchmarks.measure import PYTHON, SPECAUDIT, bare_loop, side_by_side, table

POLICY = '[effects.charge]\nclass = "irreversible"\n'
SIZES = (100, 2_000, 20_000)
_EPOCH = 1_800_000_000
_BARE_LOAD = "import json, sys; json.load(open(sys.argv[1]))"


def write_langgraph_record(path, steps):
    """A real thread of this many steps, each with one tool call, as the recorder sees it."""
    with specaudit.record(path):
        _run_thread(steps)


def write_request_record(path, steps):
    """A plain program's record of this many requests: a read, a keyed charge, and so on in turn."""
    import httpx

    receipts = (f"ch_{number:08d}" for number in range(steps))
    mock = httpx.MockTransport(lambda _: httpx.Response(200, json={"id": next(receipts)}))
    with specaudit.record(path), httpx.Client(transport=mock, base_url="https://pay.test") as http:
        for step in range(0, steps, 2):
            http.get(f"/orders/{1000 + step}")
            http.post("/charges", json=_args(step + 1), headers={"Idempotency-Key": f"k{step}"})


def write_langgraph_checkpoints(path, steps):
    """The same thread's SQLite checkpointer."""
    from langgraph.checkpoint.sqlite import SqliteSaver

    with closing(sqlite3.connect(path, check_same_thread=False)) as database:
        database.execute("PRAGMA synchronous = OFF")
        _run_thread(steps, SqliteSaver(database))


def write_temporal_history(path, steps):
    """One run of this many activities, in the form that `temporal workflow show` gives."""
    events = []

    def add(kind, **attributes):
        time = datetime.fromtimestamp(_EPOCH + len(events) / 1000, UTC).isoformat()
        header = {"eventId": str(len(events) + 1), "eventTime": time}
        events.append(header | {f"{kind}EventAttributes": attributes})
        return str(len(events))

    add("workflowExecutionStarted", workflowId="w", originalExecutionRunId="run")
    for step in range(steps):
        for stage in ("Scheduled", "Started", "Completed"):
            add(f"workflowTask{stage}")
        activity = {"activityId": str(step), "activityType": {"name": "charge"}}
        scheduled = add("activityTaskScheduled", input=_payloads(_args(step)), **activity)
        add("activityTaskStarted", scheduledEventId=scheduled, attempt=1)
        add("activityTaskCompleted", scheduledEventId=scheduled, result=_payloads("charged"))
    add("workflowExecutionCompleted")
    Path(path).write_text(json.dumps({"events": events}, indent=2))


def write_otlp_spans(path, steps):
    """One agent's span around this many GenAI tool spans, a batch a line."""
    with open(path, "w") as file:
        for step in range(steps):
            file.write(_batch(1, step + 2, 2 * step + 1, 2 * step + 2, _tool_attributes(step)))
        file.write(_batch(1, 1, 0, 2 * steps + 1, {"gen_ai.conversation.id": "c"}))


def write_otlp_agent_runs(path, steps):
    """This many traces, in each of which a model asks for one call and then answers."""

    def model(messages, reply):
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps(messages),
            "gen_ai.output.messages": json.dumps([reply]),
        }

    def message(role, **part):
        return {"role": role, "parts": [part]}

    with open(path, "w") as file:
        for step in range(steps):
            call_id = f"call-{step}"
            prompt = message("user", type="text", content=f"Please charge order {step}.")
            request = message(
                "assistant", type="tool_call", id=call_id, name="charge", arguments=_args(step)
            )
            result = message("tool", type="tool_call_response", id=call_id, response="charged")
            answer = message("assistant", type="text", content="The order is charged.")
            spans = (
                model([prompt], request),
                _tool_attributes(step) | {"gen_ai.tool.call.result": "charged"},
                model([prompt, request, result], answer),
            )
            trace, start = step + 1, 10 * step
            for number, attributes in enumerate(spans, 2):
                began = start + 2 * number
                file.write(_batch(trace, number, began, began + 1, attributes))
            agent = {"gen_ai.operation.name": "invoke_agent"}
            file.write(_batch(trace, 1, start, start + 9, agent))


# By name: the value of --from, a file name, and what writes a record of N steps there.
SOURCES = {
    "LangGraph record": ("langgraph", "run.jsonl", write_langgraph_record),
    "record of requests": ("record", "requests.jsonl", write_request_record),
    "LangGraph SQLite": ("langgraph", "run.db", write_langgraph_checkpoints),
    "Temporal": ("temporal", "run.json", write_temporal_history),
    "OTLP": ("otlp", "spans.jsonl", write_otlp_spans),
    "OTLP, a trace a step": ("otlp", "runs.jsonl", write_otlp_agent_runs),
}


def recorder_costs(folder, calls=2_000, rounds=5):
    """Rows of the milliseconds of CPU for one tool call and one step, bare and recorded."""
    charge = _charge_tool()

    def call_tool():
        for step in range(calls):
            charge.invoke(_args(step))

    for name, work in (("a tool call", call_tool), ("a step with one", lambda: _run_thread(calls))):
        costs = {False: [], True: []}
        for _ in range(rounds):
            for is_recorded, samples in costs.items():
                with specaudit.record(folder / "cost.jsonl") if is_recorded else nullcontext():
                    started = time.process_time()
                    work()
                    samples.append((time.process_time() - started) / calls * 1000)
        bare, recorded = min(costs[False]), min(costs[True])
        yield name, f"{bare:.3f}", f"{recorded:.3f}", f"{recorded - bare:.3f}"


def adapter_costs(folder, sizes=SIZES, runs=3):
    """Rows of what `specaudit check` costs on each source at each size."""
    policy = folder / "specaudit.toml"
    policy.write_text(POLICY)
    for name, (source_format, file_name, write) in SOURCES.items():
        for steps in sizes:
            path = folder / f"{steps}-{file_name}"
            # Elsewhere, since a command's peak memory starts at that of whoever forks it.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write, path, steps).result()
            command = [*SPECAUDIT, "check", "--from", source_format, "--config", policy, path]
            parsers = {".jsonl": bare_loop(path), ".json": [PYTHON, "-c", _BARE_LOAD, path]}
            bare = {"bare": parsers[path.suffix]} if path.suffix in parsers else {}
            costs = side_by_side({name: command} | bare, runs)
            cost = costs[name]
            ratio = f"{cost.cpu / costs['bare'].cpu:.1f}" if bare else "-"
            size = path.stat().st_size / 1e6
            yield (
                name,
                f"{steps:,}",
                f"{size:.1f}",
                f"{cost.cpu:.2f}",
                ratio,
                f"{cost.megabytes:.0f}",
            )


def _args(step):
    # Every other call equals all its kind, which is the most that an adapter has to remember.
    return {"order": f"o{step if step % 2 else 0}", "cents": 500}


def _tool_attributes(step):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "charge",
        "gen_ai.tool.call.id": f"call-{step}",
        "gen_ai.tool.call.arguments": json.dumps(_args(step)),
    }


def _batch(trace, number, start, end, attributes):
    """A line of OTLP/JSON with one span. Span 1 is the parent of the others."""
    span = {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{1:016x}" if number > 1 else "",
        "startTimeUnixNano": str(_EPOCH * 10**9 + start * 1000),
        "endTimeUnixNano": str(_EPOCH * 10**9 + end * 1000),
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}) + "\n"


def _payloads(value):
    encoding, data = (
        base64.b64encode(t.encode()).decode() for t in ("json/plain", json.dumps(value))
    )
    return {"payloads": [{"metadata": {"encoding": encoding}, "data": data}]}


def _charge_tool():
    from langchain_core.tools import tool

    @tool
    def charge(order: str, cents: int) -> str:
        """Charge an order."""
        return "charged"

    return charge


class _State(TypedDict):
    step: Annotated[int, operator.add]
    messages: list


def _run_thread(steps, saver=None):
    from langchain_core.messages import AIMessage
    from langgraph.graph import END, START, StateGraph

    charge = _charge_tool()

    def act(state):
        step = state["step"]
        call = {"name": "charge", "args": _args(step), "id": f"call-{step}", "type": "tool_call"}
        return {"step": 1, "messages": [AIMessage("", tool_calls=[call]), charge.invoke(call)]}

    graph = StateGraph(_State).add_node(act).add_edge(START, "act")
    graph.add_conditional_edges("act", lambda state: "act" if state["step"] < steps else END)
    config = {"recursion_limit": steps + 10, "configurable": {"thread_id": "t"}}
    graph.compile(saver).invoke({"step": 0}, config)


def main():
    with tempfile.TemporaryDirectory() as folder:
        header = ("source", "steps", "MB on disk", "CPU s", "times a bare JSON loop", "peak MB")
        table("The adapters", header, adapter_costs(Path(folder)))
        header = ("work", "bare ms", "recorded ms", "added ms")
        table("The recorder", header, recorder_costs(Path(folder)))


if __name__ == "__main__":
    main()
