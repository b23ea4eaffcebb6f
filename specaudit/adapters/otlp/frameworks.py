"""The table of what each framework and convention writes in its spans.

Frameworks mix conventions, so every entry applies to every span. Where a span has the attributes
of several entries, the earlier entry wins. To support a new framework, add an entry.
"""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import count
from typing import Literal, NamedTuple

Role = Literal["tool", "model", "agent", "step", "workflow", "request"]


class Framework(NamedTuple):
    """One framework's quirks. It lists only what differs from OpenInference and GenAI."""

    name: str
    marker: str = ""  # an attribute that only its tool spans have
    capture: str = ""  # how to make it record args, where `marker` is found

    # What a span is.
    roles: Mapping[str, Mapping[str, Role]] = {}  # by an attribute's value, in lower case
    names: Mapping[str, Role] = {}  # by a pattern for the span's name, which wins
    built_in: str = ""  # a pattern for the names of its own tools, which send nothing

    # Attributes. `EVENT/NAME` is an attribute of an event, and `PREFIX.*` a flattened list or map.
    tool: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    result: tuple[str, ...] = ()
    call_id: tuple[str, ...] = ()
    session: tuple[str, ...] = ()
    message: tuple[str, ...] = ()  # the id of a queue's message, which each delivery of it has
    prompt: tuple[str, ...] = ()  # the messages that a model was given
    reply: tuple[str, ...] = ()  # what the model said
    metadata: tuple[str, ...] = ()  # LangChain's, which names LangGraph's tasks
    status: tuple[str, ...] = ()  # more that says how it ended, read as `NAME=VALUE`
    task: tuple[str, ...] = ()  # names the task on a span that holds all of the task's tries
    approval: tuple[str, ...] = ()  # on an event: whether a person approved a call
    late_start: tuple[str, ...] = ()  # on an agent's span that starts after its approved calls
    # The keys of an object that it wraps args or results in. The first holds the value.
    envelopes: tuple[tuple[str, ...], ...] = ()
    blank: Mapping[str, str] = {}  # what it writes in place of content that is not captured

    # A cancellation leaves a span's status unset, so only these show it.
    cancelled: Mapping[str, str | None] = {}  # an attribute and its value, or None for any
    records_every_result: bool = False  # so a tool span with args and no result was cancelled

    # Patterns for the start of a line of a span's error, status or result.
    refused: str = ""  # the tool never ran; a group named `tool` must be its name
    paused: str = ""  # it waits for a person, and will be run again
    timed_out: str = ""  # a timeout that leaves the span's status OK
    discarded: str = ""  # a guardrail threw the run away
    unclear: str = ""  # a tool's own error and rejected args both read like this
    gave_up: str = ""  # it ran out of retries; a group holds the number of tries

    # Patterns for the start of other texts.
    failed_try: str = ""  # the name of the event that a retry leaves on a step's span
    result_guard: str = ""  # the name of a span that may keep a tool's result from the model
    confirmed_id: str = ""  # a call with such an id runs again only after a person confirmed it
    fork_queue: str = ""  # an attribute's value on a workflow that may be a fork

    # Patterns for a prompt that the framework wrote itself, each with what that means.
    retry_prompts: Mapping[str, str] = {}


FRAMEWORKS = (
    Framework(
        "OpenAI Agents",
        names={"turn": "step"},
        built_in=r"handoff( to .*)?",
        late_start=("graph.node.id",),
        refused=r".*was manually rejected by user|Tool execution was not approved"
        r"|.*Invalid JSON input for tool|An error occurred while parsing tool arguments",
        timed_out=r"Tool '.*' timed out after",
        discarded=r"Guardrail tripwire triggered",
        unclear=r".*details are redacted",
        result_guard=r"Tool output \(",
    ),
    Framework(
        "Pydantic AI",
        marker="logfire.json_schema",
        capture="set include_content=True in InstrumentationSettings",
        names={"running tool": "tool", "agent run": "agent"},
        built_in=r"final_result(_\w+)?",
        args=("tool_arguments",),
        result=("tool_response",),
        status=("pydantic_ai.tool.failure_stage", "pydantic_ai.tool.deferral.name"),
        approval=("*/pydantic_ai.approval.approved",),
        refused=r"pydantic_ai.tool.failure_stage=validation|\d+ validation errors?:$",
        paused=r"pydantic_ai.tool.deferral.name=|\S*\b(ApprovalRequired|CallDeferred)$",
        retry_prompts={
            r"<pyai:(retry_feedback|validation_errors)>|Fix the errors and try again": (
                "Pydantic AI rejected the output and asked the model again"
            )
        },
    ),
    Framework(
        "Google ADK",
        marker="gcp.vertex.agent.event_id",
        capture="set OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental and "
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY, and leave "
        "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS unset",
        names={"call_llm": "model"},
        built_in=r"\(merged( tools)?\)|transfer_to_agent|exit_loop|set_model_response",
        args=("gcp.vertex.agent.tool_call_args",),
        result=("gcp.vertex.agent.tool_response",),
        prompt=("gcp.vertex.agent.llm_request",),
        reply=("gcp.vertex.agent.llm_response",),
        envelopes=(("response", "id", "name"),),
        blank={"gcp.vertex.agent.tool_call_args": "{}", "gcp.vertex.agent.tool_response": "{}"},
        cancelled={"gen_ai.tool.call.id": "<not specified>"},
        refused=r"Invoking `.*` failed (as the following mandatory|due to argument validation)"
        r"|This tool call is rejected|(ValueError: )?Tool '(?P<tool>.*)' not found",
        paused=r"This tool call requires confirmation",
        confirmed_id=r"adk-",
        retry_prompts={r"^For context:": "the workflow agent ran it again"},
    ),
    Framework(
        "CrewAI",
        built_in=r"(?i:delegate.work.to.coworker|ask.question.to.coworker)",
        task=("task_key",),
        refused=r"Tool '(?P<tool>.*)' arguments validation failed|Tool not found$",
        discarded=r".*Task failed .*validation after \d+ retries",
        retry_prompts={
            r"Previous attempt failed validation": "a guardrail made CrewAI run the task again"
        },
    ),
    Framework(
        "Strands",
        names={"execute_event_loop_cycle": "step"},
        built_in=r"handoff_to_agent",
        args=("gen_ai.tool.message/content",),
        result=("gen_ai.choice/message",),
        prompt=("gen_ai.*.message/content",),
        reply=("gen_ai.choice/message",),
        cancelled={"strands.cancellation.type": None},
        refused=r"(Error: )?Validation failed for input parameters|Unknown tool: ",
    ),
    Framework("smolagents", names={r"Step \d+": "step"}, built_in=r"final_answer"),
    Framework(
        "LlamaIndex",
        names={r"\w*Agent\w*\.run": "agent", r"\w+\._prepare_chat_with_tools": "step"},
        built_in=r"handoff",
        refused=r"(TypeError: )?(\S+\.)?(?P<tool>\w+)\(\) (missing \d+ required|got an unexpected)",
        paused=r"\S*\bWaitingForEvent\b",
    ),
    Framework(
        "Microsoft Agent Framework",
        marker="agent_framework.function.invocation.duration",
        capture="set ENABLE_SENSITIVE_DATA=true",
        built_in=r"handoff_to_.*",
        records_every_result=True,
    ),
    Framework(
        "DBOS",
        marker="operationType",
        capture="DBOS never records them, so set them on DBOS.span and list them in args_from",
        roles={
            "operationType": {"step": "tool", "workflow": "workflow"},
            "dbos.operation.type": {"step": "tool", "workflow": "workflow"},
        },
        built_in=r"DBOS\..*",
        session=("operationUUID", "dbos.operation.workflow_id"),
        gave_up=r".*exceeded its maximum of (\d+) retries",
        failed_try=r"Step attempt \d+ failed$",
        fork_queue=r"_dbos_internal_queue$",
    ),
    Framework(
        "Vercel AI SDK",
        marker="ai.operationId",
        capture="set recordInputs: true in the telemetry settings",
        names={
            r"ai\.toolCall": "tool",
            r"ai\.\w+\.do(Generate|Stream)": "model",
            r"ai\.(generate|stream)(Text|Object)": "agent",
        },
        tool=("ai.toolCall.name",),
        args=("ai.toolCall.args", "ai.toolCall.input"),
        result=("ai.toolCall.result", "ai.toolCall.output"),
        call_id=("ai.toolCall.id",),
        session=("ai.telemetry.metadata.sessionId",),
        prompt=("ai.prompt.messages",),
        reply=("ai.response.toolCalls", "ai.response.text"),
    ),
    Framework(
        "OpenLLMetry",
        marker="traceloop.span.kind",
        capture="set TRACELOOP_TRACE_CONTENT=true",
        roles={
            "traceloop.span.kind": {"tool": "tool", "agent": "agent"},
            "llm.request.type": {"chat": "model"},
        },
        tool=("traceloop.entity.name",),
        args=("traceloop.entity.input",),
        result=("traceloop.entity.output",),
        session=("traceloop.association.properties.session_id",),
        prompt=("gen_ai.prompt.*",),
        reply=("gen_ai.completion.*",),
        metadata=("traceloop.association.properties.*",),
        envelopes=(
            ("inputs", "tags", "kwargs"),
            ("input_str", "tags", "kwargs"),
            ("output", "kwargs"),
            ("outputs", "kwargs"),
        ),
    ),
    Framework(
        "Langfuse",
        marker="langfuse.observation.type",
        capture="leave capture_input on, and do not mask it",
        roles={
            "langfuse.observation.type": {"tool": "tool", "generation": "model", "agent": "agent"}
        },
        args=("langfuse.observation.input",),
        result=("langfuse.observation.output",),
        session=("langfuse.session.id",),
        prompt=("langfuse.observation.input",),
        reply=("langfuse.observation.output",),
        metadata=("langfuse.observation.metadata.*",),
        status=("langfuse.observation.status_message",),
        paused=r"langfuse.observation.status_message=\(Interrupt\(",
    ),
    Framework(
        "LangSmith",
        marker="langsmith.span.kind",
        capture="unset LANGSMITH_HIDE_INPUTS",
        roles={"langsmith.span.kind": {"tool": "tool", "llm": "model"}},
        args=("gen_ai.prompt",),
        result=("gen_ai.completion",),
        session=("langsmith.metadata.session_id", "langsmith.metadata.conversation_id"),
        prompt=("gen_ai.prompt",),
        reply=("gen_ai.completion",),
        metadata=("langsmith.metadata.*",),
        envelopes=(("input",), ("output",)),
        blank={"gen_ai.prompt": "{}"},
    ),
    Framework(
        "MLflow",
        marker="mlflow.spanType",
        capture="call span.set_inputs() on the tool's span",
        roles={
            "mlflow.spanType": {
                '"tool"': "tool",
                '"llm"': "model",
                '"chat_model"': "model",
                '"agent"': "agent",
            }
        },
        args=("mlflow.spanInputs",),
        result=("mlflow.spanOutputs",),
        prompt=("mlflow.spanInputs",),
        reply=("mlflow.spanOutputs",),
    ),
    Framework(
        "LangChain",
        metadata=("metadata",),
        refused=r"(\w+: |\w+\(.)?\d+ validation errors? for (?P<tool>\S+)$"
        r"|.*in _parse_input$",
        paused=r"\S*\b(Graph|Node)Interrupt\b",
    ),
    Framework(
        "MCP",
        roles={"mcp.method.name": {"tools/call": "tool"}},
        refused=r"(\S+: )?(Input validation error: |Unknown tool: )"
        r"|.*validation errors? for (?P<tool>\w+)Arguments$",
    ),
    Framework(
        "HTTP",
        roles={
            "http.request.method": {"post": "request", "patch": "request"},
            "http.method": {"post": "request", "patch": "request"},
        },
    ),
    Framework("messaging", message=("messaging.message.id",)),
    Framework(
        "OpenInference",
        marker="openinference.span.kind",
        capture="unset OPENINFERENCE_HIDE_INPUTS, and for OpenAI Agents set "
        "trace_include_sensitive_data=True",
        roles={"openinference.span.kind": {"tool": "tool", "llm": "model", "agent": "agent"}},
        tool=("tool.name",),
        args=("input.value",),
        result=("output.value",),
        call_id=("tool_call.id", "tool.id"),
        session=("session.id",),
        prompt=("llm.input_messages.*", "input.value"),
        reply=("llm.output_messages.*", "output.value"),
    ),
    Framework(
        "GenAI",
        names={"execute_tool .+": "tool", "invoke_agent": "agent"},
        roles={
            "gen_ai.operation.name": {
                "execute_tool": "tool",
                "chat": "model",
                "generate_content": "model",
                "text_completion": "model",
                "invoke_agent": "agent",
                "agent_step": "step",
            }
        },
        tool=("gen_ai.tool.name",),
        args=("gen_ai.tool.call.arguments",),
        result=("gen_ai.tool.call.result",),
        call_id=("gen_ai.tool.call.id",),
        session=("gen_ai.conversation.id", "test.case.name"),
        prompt=("gen_ai.input.messages", "gen_ai.client.*/gen_ai.input.messages"),
        reply=("gen_ai.output.messages", "gen_ai.client.*/gen_ai.output.messages"),
    ),
)

_NAMES = [(re.compile(name), role) for one in FRAMEWORKS for name, role in one.names.items()]
_CAPTURE = "turn on the instrumentation's capture of content, or give args_from in the policy"
_SOURCES = (("code.file.path", "code.line.number"), ("code.filepath", "code.lineno"))


class Keys:
    """The keys from the table that a span has, by what they hold."""

    def __init__(self, attributes: tuple[str, ...], has_events: bool) -> None:
        names, lines = set(attributes), "\n".join(("", *attributes))

        def present(column: str) -> list[str]:
            listed = _column(column)
            own = [k for k in listed if k in names or (k[-1] == "*" and f"\n{k[:-1]}" in lines)]
            return own + [key for key in listed if has_events and "/" in key]

        self.tool, self.call_id, self.session = map(present, ("tool", "call_id", "session"))
        self.args, self.result, self.status = map(present, ("args", "result", "status"))
        self.prompt, self.reply, self.metadata = map(present, ("prompt", "reply", "metadata"))
        self.task, self.approval, self.late_start = map(present, ("task", "approval", "late_start"))
        self.message = present("message")
        self.roles = [pair for one in FRAMEWORKS for pair in one.roles.items() if pair[0] in names]
        self.cancelled = [p for one in FRAMEWORKS for p in one.cancelled.items() if p[0] in names]
        self.source = next(filter(names.issuperset, _SOURCES), None)
        self.is_mcp = "mcp.method.name" in names

        marked = [one for one in FRAMEWORKS if one.marker in names]
        self.envelopes = [keys for one in marked for keys in one.envelopes]
        self.blanks = [one.blank for one in marked if one.blank]
        self.capture = marked[0].capture if marked else _CAPTURE
        lacks_result = bool(self.args) and names.isdisjoint(self.result)
        self.never_returned = lacks_result and any(one.records_every_result for one in marked)


# A file's spans have few different sets of attribute names, so the table is searched once for each.
keys_for = lru_cache(maxsize=4096)(Keys)


@lru_cache(maxsize=4096)
def role_by_name(name: str) -> Role | None:
    """The role that a span's name alone gives it."""
    return next((role for known, role in _NAMES if known.fullmatch(name)), None)


@lru_cache(maxsize=4096)
def is_built_in(tool: str) -> bool:
    """Whether this is a framework's own tool, such as a handoff."""
    return bool(pattern("built_in").fullmatch(tool))


@cache
def pattern(column: str) -> re.Pattern[str]:
    """Finds a line that starts with any framework's pattern in this column of the table."""
    numbers = count()  # no two groups of a pattern may have one name
    choices = "|".join(filter(None, (getattr(one, column) for one in FRAMEWORKS)))
    return re.compile("(?m)^(?:" + re.sub("<tool>", lambda _: f"<t{next(numbers)}>", choices) + ")")


@cache
def _column(name: str) -> list[str]:
    return [key for one in FRAMEWORKS for key in getattr(one, name)]
