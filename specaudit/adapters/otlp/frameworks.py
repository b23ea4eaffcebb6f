"""The table of what each framework and convention writes in its spans.

Frameworks mix conventions, so every entry applies to every span. Where a span has the attributes
of several entries, the earlier entry wins. To support a new framework, add an entry.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from specaudit.adapters.otlp.spans import Role

# Marks of behaviour that takes code to follow, and so has no column in the table.
ADK_CALL_ID = "adk-"  # ADK runs a call with such an id again only after a person confirmed it
CREWAI_TASK = "task_key"  # on a task's span, which holds all of the task's tries
DBOS_FORK_QUEUE = "_dbos_internal_queue"  # forks run on it, as do resumed and scheduled workflows
DBOS_RETRY = re.compile(r"Step attempt \d+ failed")  # an event on a step's span
DBOS_GAVE_UP = re.compile(r"exceeded its maximum of (\d+) retries")
MCP_METHOD = "mcp.method.name"
OPENAI_AGENT = "graph.node.id"  # on an agent's span
OPENAI_OUTPUT_GUARDRAIL = "Tool output ("  # starts the name of a span inside a tool's
OPENAI_REDACTED_ERROR = "details are redacted"  # a tool's error and bad args both read like this
PYDANTIC_APPROVED = "pydantic_ai.approval.approved"  # on an event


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
    prompt: tuple[str, ...] = ()  # the messages that a model was given
    reply: tuple[str, ...] = ()  # what the model said
    metadata: tuple[str, ...] = ()  # LangChain's, which names LangGraph's tasks
    status: tuple[str, ...] = ()  # more that says how it ended, read as `NAME=VALUE`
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

    # Patterns for a prompt that the framework wrote itself, each with what that means.
    retry_prompts: Mapping[str, str] = {}


FRAMEWORKS = (
    Framework(
        "OpenAI Agents",
        names={"turn": "step"},
        built_in=r"handoff( to .*)?",
        refused=r".*was manually rejected by user|Tool execution was not approved"
        r"|.*Invalid JSON input for tool|An error occurred while parsing tool arguments",
        timed_out=r"Tool '.*' timed out after",
        discarded=r"Guardrail tripwire triggered",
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
        retry_prompts={r"^For context:": "the workflow agent ran it again"},
    ),
    Framework(
        "CrewAI",
        built_in=r"(?i:delegate.work.to.coworker|ask.question.to.coworker)",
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
        roles={MCP_METHOD: {"tools/call": "tool"}},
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
