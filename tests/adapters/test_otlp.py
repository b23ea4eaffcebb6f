"""How traces are read, on spans made by hand."""

import json
from pathlib import Path

import pytest

from tests.adapters.support import audit, errors, rules

POLICY = '[effects.mail]\nclass = "irreversible"\n'
SAGA = POLICY + (
    '[effects.book]\nclass = "compensable"\nkeyless = true\ncompensator = "cancel"\n'
    '[effects.cancel]\nclass = "idempotent"\nkeyless = true\n'
)
TO_A = {"to": "a@example.test"}


def span(name, *children, error=None, **fields):
    """A span that starts after its elder sibling has ended."""
    return {"name": name, "children": children, "error": error, "attrs": {}} | fields


def tool(name, args, *children, call_id=None, result=None, **fields):
    attrs = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.id": call_id}
    attrs["gen_ai.tool.call.arguments"] = json.dumps(args) if isinstance(args, dict) else args
    return span(
        f"execute_tool {name}",
        *children,
        attrs=attrs | {"gen_ai.tool.call.result": result},
        **fields,
    )


def mail(*children, args=TO_A, **fields):
    return tool("mail", args, *children, **fields)


def agent(*children, name="shop", session=None, **fields):
    attrs = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": session}
    return span(name, *children, attrs=attrs, **fields)


def model(*said, asks=None, replies=None, after=None):
    """A model's turn. `said` are the user's prompts so far, and `after` is its own last reply."""
    prompts = [{"role": "user", "parts": [{"type": "text", "content": text}]} for text in said]
    prompts[-1:-1] = [{"role": "assistant", "content": after}] if after else []
    parts = [{"type": "tool_call", "id": "c1", "name": "mail", "arguments": asks}] if asks else []
    parts += [{"type": "text", "content": replies}] if replies else []
    attrs = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(prompts)}
    attrs["gen_ai.output.messages"] = json.dumps([{"role": "assistant", "parts": parts}])
    return span("chat", attrs=attrs)


def post(status=200, url="https://mail.example.test/send"):
    attrs = {"http.request.method": "POST", "url.full": url, "http.response.status_code": status}
    return span("POST", attrs=attrs, error=None if status == 200 else "failed")


def step(name, workflow="w1", **fields):
    return span(name, attrs={"operationType": "step", "operationUUID": workflow}, **fields)


def workflow(*steps, **fields):
    attrs = {"operationType": "workflow", "operationUUID": "w1"}
    return span("order", *steps, attrs=attrs, **fields)


def node(name, *children, task="t1", number=1, **fields):
    """One try of a LangGraph task."""
    metadata = {
        "thread_id": "thread",
        "langgraph_node": name,
        "langgraph_step": number,
        "langgraph_path": ["__pregel_pull", name],
        "langgraph_checkpoint_ns": f"{name}:{task}",
    }
    return span(name, *children, attrs={"metadata": json.dumps(metadata)}, **fields)


def with_attributes(one, **attrs):
    return one | {"attrs": one["attrs"] | attrs}


def listed(attributes):
    def typed(value):
        if isinstance(value, dict):
            return {"kvlistValue": {"values": listed(value)}}
        return {"boolValue": value} if isinstance(value, bool) else {"stringValue": str(value)}

    return [{"key": k, "value": typed(v)} for k, v in attributes.items() if v is not None]


def flattened(roots):
    """Each span in OTLP's terms, with a trace for each root. A `crashed` one is never written."""
    spans, clock = [], iter(range(1000, 10**9, 1000))

    def add(one, trace, parent):
        start = next(clock)
        for child in one["children"]:
            add(child, trace, f"{start:016x}")
        raw = {
            "traceId": f"{trace:032x}",
            "spanId": f"{start:016x}",
            "parentSpanId": parent,
            "name": one["name"],
            "startTimeUnixNano": start,
            "endTimeUnixNano": next(clock),
            "attributes": listed(one["attrs"]),
            "droppedAttributesCount": one.get("dropped", 0),
            "status": {"code": 2, "message": one["error"]} if one["error"] else {},
        }
        raw["events"] = [
            {"name": name, "attributes": listed(given)} for name, given in one.get("events", ())
        ]
        raw |= one.get("raw", {})
        spans.extend([] if one.get("crashed") else [raw])

    for trace, root in enumerate(roots, 1):
        add(root, trace, "")
    return spans


def as_otlp(spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def as_jaeger(spans, reference="CHILD_OF"):
    def convert(raw):
        tags = [{"key": a["key"], "value": a["value"]["stringValue"]} for a in raw["attributes"]]
        parent = {"refType": reference, "spanID": raw["parentSpanId"]}
        return {
            "traceID": raw["traceId"],
            "spanID": raw["spanId"],
            "operationName": raw["name"],
            "references": [parent] if raw["parentSpanId"] else [],
            "startTime": raw["startTimeUnixNano"] // 1000,
            "duration": (raw["endTimeUnixNano"] - raw["startTimeUnixNano"]) // 1000,
            "tags": [*tags, {"key": "error", "type": "bool", "value": bool(raw["status"])}],
            "logs": None,
        }

    return {"data": [{"traceID": spans[0]["traceId"], "spans": list(map(convert, spans))}]}


def checked(*roots, policy=POLICY, export=as_otlp):
    Path("spans.json").write_text(json.dumps(export(flattened(roots))))
    return audit("spans.json", None, policy)


def blind_spots(result):
    assert rules(result) == {}
    return "\n".join(result.summary.blind_spots)


EXPORTS = {
    "jaeger": as_jaeger,
    "jaeger-follows-from": lambda spans: as_jaeger(spans, "FOLLOWS_FROM"),
    "jaeger-one-trace": lambda spans: {"data": as_jaeger(spans)["data"][0]},
    "parent-of-zeros": lambda spans: as_otlp(
        [one | {"parentSpanId": one["parentSpanId"] or "0" * 16} for one in spans]
    ),
    "jaeger-v3": lambda spans: {"result": as_otlp(spans)},
    "tempo": lambda spans: {"batches": [{"resource": {}, "scopeSpans": [{"spans": spans}]}]},
    "times-as-floats": lambda spans: as_otlp(
        [one | {k: 1e18 + one[k] * 1e3 for k in one if k.endswith("Nano")} for one in spans]
    ),
    "tempo-v2": lambda spans: {"trace": as_otlp(spans)},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_reads_as_otlp_does(name):
    run = agent(mail(error="TimeoutError"), mail())
    plain, exported = checked(run), checked(run, export=EXPORTS[name])
    [expected], [found] = plain.findings, exported.findings
    assert (found.message, found.certain) == (expected.message, False)
    assert exported.summary.blind_spots == plain.summary.blind_spots


@pytest.mark.parametrize(
    "export",
    [
        lambda spans: {"trace": as_otlp(spans), "status": "PARTIAL", "message": "too large"},
        lambda spans: as_jaeger(spans) | {"errors": [{"code": 500, "msg": "too large"}]},
    ],
    ids=["tempo", "jaeger"],
)
def test_an_export_that_says_it_is_incomplete_does_not_pass(export):
    assert "all the spans (too large)" in errors(checked(agent(mail()), export=export))


def test_an_error_that_a_tool_only_recorded_is_no_success():
    timeout = {"key": "exception.type", "value": {"stringValue": "TimeoutError"}}
    caught = {"events": [{"name": "exception", "attributes": [timeout]}]}
    assert rules(checked(agent(mail(raw=caught), mail()))) == {"duplicate-effect": 1}
    assert rules(checked(agent(mail(raw=caught | {"status": {"code": 1}}), mail()))) == {}


def test_two_turns_that_go_on_from_one_reply_are_a_rewind_even_with_no_session():
    greeting = agent(model("hi", replies="Hello."))
    turn = agent(model("hi", "mail", after="Hello."), mail())
    assert rules(checked(greeting, turn, turn)) == {"duplicate-effect": 1}
    assert rules(checked(greeting, greeting, turn, turn)) == {}
    assert rules(checked(agent(model("hi", replies="Good day.")), turn, turn)) == {}


WORDS = [{"to": "a", "text": text} for text in ("It will be late.", "Sorry, it is late.")]
REPEATS = {
    "an error as a result": ([agent(mail(result="Error: no answer"), mail())], "the call failed"),
    "a client's retry": ([agent(mail(post(504), post()))], "HTTP client sent the request again"),
    "a crash": (
        [agent(model("go"), mail(), crashed=True), agent(model("go"), mail())],
        "after a crash",
    ),
    "a call in flight at a crash": (
        [agent(model("go", asks=TO_A), crashed=True), agent(model("go"), mail())],
        "after a crash",
    ),
    "a rejected answer": (
        [agent(model("go"), mail(), model("go"), model("go"), mail())],
        "rejected the model's reply",
    ),
    "a retry in other words": (
        [
            agent(model("go"), mail(args=WORDS[0]), error="x"),
            agent(model("go"), mail(args=WORDS[1])),
        ],
        "after shop failed",
    ),
    "a redelivery": (
        [span("job", agent(mail(), session="s"), attrs={"messaging.message.id": "m1"})] * 2,
        "a redelivery of the job",
    ),
    "a node's retry": (
        [span("graph", node("send", mail(), error="x"), node("send", mail()))],
        "a retry ran send again, after an error",
    ),
    "a node whose result was lost": (
        [span("graph", node("send", mail())), span("graph", node("send", mail()))],
        "a resume ran send again, after its result was lost",
    ),
    "a resume in other words": (
        [
            span("graph", node("send", mail(args=WORDS[0]), error="GraphInterrupt")),
            span("graph", node("send", mail(args=WORDS[1]))),
        ],
        "after an interrupt",
    ),
    "args as a map, and then as a repr": (
        [
            agent(
                with_attributes(mail(error="x"), **{"gen_ai.tool.call.arguments": TO_A}),
                mail(args=repr(TO_A)),
            )
        ],
        "the call failed",
    ),
    "a recovery": (
        [workflow(step("look"), crashed=True), workflow(step("look"), step("mail"))],
        "DBOS recovered the workflow",
    ),
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_repeat_names_its_cause(name):
    roots, cause = REPEATS[name]
    [finding] = checked(*roots, policy=POLICY + '[effects.look]\nclass = "pure"').findings
    assert finding.rule == "duplicate-effect"
    assert cause in finding.message


HEALTHY = {
    "a refused request": [agent(mail(post(429), post()))],
    "a refused call": [agent(mail(post(429), error="x"), mail(post()))],
    "a request that never connected": [agent(mail(post(None) | {"error": "ConnectError"}, post()))],
    "two requests of one call": [agent(mail(post(), post()))],
    "a model's request": [
        agent(
            mail(
                post(500, "https://x.test/v1/chat/completions"),
                post(200, "https://x.test/v1/chat/completions"),
            )
        )
    ],
    "two texts in one run": [agent(mail(args=WORDS[0]), mail(args=WORDS[1]))],
    "another prompt after a failure": [
        agent(model("one"), mail(), error="x"),
        agent(model("two"), mail()),
    ],
    "a tool that only runs a sub-agent": [agent(tool("clerk", {}, agent(mail(), name="clerk")))],
    "a handoff": [agent(tool("transfer_to_agent", {}), tool("transfer_to_agent", {}))],
    "a replayed step": [workflow(step("mail"), error="cancelled"), workflow(step("mail"))],
    "two tests that replay one reply": [agent(model("go"), mail(call_id="call_4b4b85ca"))] * 2,
    "one job that serves two conversations": [
        span("job", agent(mail(), session="a"), agent(mail(), session="b"))
    ],
    "no call": [agent(model("hello"))],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_trace_passes(name):
    assert checked(*HEALTHY[name]).verdict == "pass"


def test_a_repeat_with_no_known_cause_is_a_hazard_unless_the_effect_is_repeatable():
    handoff = span("request", agent(mail()), agent(mail(), name="billing"))
    assert rules(checked(handoff)) == {"repeated-effect": 1}
    assert rules(checked(handoff, policy=POLICY + "repeatable = true")) == {}


def test_a_later_turn_means_its_repeat_only_if_there_was_an_agent_to_ask():
    job = span("job", mail(), attrs={"session.id": "s"})
    assert rules(checked(job, job)) == {"repeated-effect": 1}
    turn = agent(mail(), session="s")
    assert "capture of the model's messages" in blind_spots(checked(turn, turn))


def test_spans_that_are_each_others_parents_are_an_error():
    def looped(spans):
        spans[1]["parentSpanId"] = spans[0]["spanId"]
        return as_otlp(spans)

    assert "each other's parents" in errors(checked(agent(mail()), export=looped))


def test_spans_nested_past_the_limit_are_an_error():
    nested = mail()
    for _ in range(501):
        nested = span("inner", nested)
    assert "deeper than the limit of 500" in errors(checked(nested))


def test_a_tool_that_drafts_with_an_agent_still_sends():
    drafts = agent(model("draft"), name="writer")
    assert rules(checked(agent(mail(drafts, error="x"), mail(drafts)))) == {"duplicate-effect": 1}


def test_a_pause_sent_nothing_unless_the_policy_or_a_request_says_so():
    def paused(*requests):
        return agent(mail(*requests, error="GraphInterrupt"), mail())

    assert 'set interrupts = "after"' in blind_spots(checked(paused()))
    assert rules(checked(paused(post()))) == {"duplicate-effect": 1}
    assert rules(checked(paused(), policy=POLICY + 'interrupts = "after"')) == {
        "duplicate-effect": 1
    }


@pytest.mark.parametrize(
    ("prompts", "found"), [(["hi", "no"], {"orphaned-effect": 1}), (["mail", "no"], {})]
)
def test_a_rewind_orphans_its_turn_and_trimming_does_not(prompts, found):
    turns = [[model("hi")], [model("hi", "mail"), mail()], [model(*prompts)]]
    assert rules(checked(*(agent(*turn, session="s") for turn in turns))) == found


def test_a_workflow_that_fails_for_good_owes_only_what_it_can_undo():
    done = step("book"), step("mail")
    [finding] = checked(workflow(*done, error="x"), policy=SAGA).findings
    assert finding.effect == "book"
    assert rules(checked(workflow(*done, step("cancel"), error="x"), policy=SAGA)) == {}


@pytest.mark.parametrize(("delay", "found"), [(20, {"lost-update": 1}), (0, {})])
def test_parallel_agents_are_actors_of_their_own(delay, found):
    policy = '[effects.get]\nreads = "cart"\n[effects.put]\nwrites = "cart"\n'
    spans = flattened(
        [span("job", *(agent(tool("get", {}), tool("put", {}), name=n) for n in "ab"))]
    )
    spans[1]["startTimeUnixNano"] += delay * 1000  # a writes only after b has
    assert rules(checked(export=lambda _: as_otlp(spans), policy=policy)) == found


def test_a_policy_names_a_span_with_its_args_and_result():
    def sent(state):
        return span("smtp send", attrs={"app.args": json.dumps(TO_A), "app.state": state})

    policy = POLICY + 'span = "smtp *"\nargs_from = "app.args"\nresult_from = "app.state"\n'
    job = span("job", sent("deferred"), sent("sent"))
    assert rules(checked(job, policy=policy + 'ok_on = ["sent"]')) == {"duplicate-effect": 1}
    assert "give an [effects] table the name of a span" in errors(checked(job))


@pytest.mark.parametrize(
    ("args", "switch"),
    [
        (None, "capture of content"),
        ("__REDACTED__", "capture of content"),
        ('{"to": {"name": "a"}', "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"),
    ],
)
def test_missing_args_are_an_error_only_after_a_sign_of_a_repeat(args, switch):
    assert switch in blind_spots(checked(agent(mail(args=args), mail(args=args))))
    assert switch in errors(checked(agent(mail(args=args, error="x"), mail(args=args))))


def test_a_pause_with_no_resume_is_a_blind_spot():
    assert "with trace(" in blind_spots(checked(span("job", agent(model("go"), mail()))))


def test_a_span_that_lost_what_it_is_does_not_pass_for_no_call():
    assert "OTEL_ATTRIBUTE_COUNT_LIMIT" in errors(checked(agent(span("mail", dropped=5))))


@pytest.mark.parametrize(
    "again",
    [mail(dropped=3), with_attributes(mail(), metadata='{"thread_id": "thr')],
    ids=["dropped", "cut"],
)
def test_a_repeat_is_not_taken_as_meant_if_its_attributes_are_cut_short(again):
    assert "would show why are cut short" in errors(checked(agent(mail(), again)))


def test_a_rewind_is_found_beside_an_unrelated_langgraph_trace():
    turns = [[model("hi")], [model("hi", "mail"), mail()], [model("hi", "no")]]
    chat = [agent(*turn, session="s") for turn in turns]
    assert rules(checked(*chat, span("graph", node("plan")))) == {"orphaned-effect": 1}


def test_a_final_answer_is_not_said_to_have_paused():
    assert "paused" not in blind_spots(
        checked(span("job", agent(model("go"), tool("final_answer", {}))))
    )


@pytest.mark.parametrize(("is_approved", "found"), [(False, {"orphaned-effect": 1}), (True, {})])
def test_a_call_that_a_person_rejected_must_not_run(is_approved, found):
    answer = {"pydantic_ai.approval.approved": is_approved, "gen_ai.tool.call.id": "c1"}
    assert rules(checked(agent(mail(call_id="c1"), events=[("approval", answer)]))) == found


@pytest.mark.parametrize("events", [2, 3])
def test_a_step_that_ran_out_of_retries_made_as_many_attempts_as_it_says(events):
    failed = [(f"Step attempt {n} failed", {"error": "TimeoutError"}) for n in range(events)]
    gave_up = step("mail", events=failed, error="Step mail has exceeded its maximum of 3 retries")
    assert checked(workflow(gave_up)).summary.calls == {"mail": 3}


@pytest.mark.parametrize(("key", "found"), [("session_id", False), ("call_id", True)])
def test_a_key_can_be_made_of_the_ids_in_a_trace(key, found):
    policy = f'[effects.mail]\nclass = "idempotent"\nkey = "{{{key}}}"'
    run = agent(mail(call_id="c1", error="x"), mail(call_id="c2"), session="s")
    assert ("duplicate-effect" in rules(checked(run, policy=policy))) == found


def test_a_finding_points_at_the_source_line_that_a_span_gives():
    located = with_attributes(mail(), **{"code.file.path": "shop.py", "code.line.number": 7})
    [finding] = checked(agent(mail(error="x"), located)).findings
    assert finding.primary.at == "shop.py:7"


def test_calls_that_only_the_messages_show_are_an_error_if_they_may_repeat():
    asked = {"role": "assistant", "parts": [{"name": "mail", "arguments": TO_A}]}
    said = json.dumps([{"role": "user", "content": "go"}, asked])
    run = agent(with_attributes(model("go"), **{"gen_ai.input.messages": said}))
    assert "asked for but with no span" in blind_spots(checked(run))
    assert "may have been repeated, but has no span" in errors(checked(run, run))


JOBS = {
    "a redelivery": (REPEATS["a redelivery"][0], {"duplicate-effect": 1}),
    "a failed job": ([span("job", mail(), error="x"), span("job", mail())], {"repeated-effect": 1}),
    "a failed workflow": ([workflow(step("book"), error="x")], {"missing-compensation": 1}),
    "a replayed step": (HEALTHY["a replayed step"], {}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_span_around_each_job_changes_no_finding(name):
    jobs, found = JOBS[name]
    assert rules(checked(*jobs, policy=SAGA)) == found
    assert rules(checked(*(span("POST /jobs", job) for job in jobs), policy=SAGA)) == found
