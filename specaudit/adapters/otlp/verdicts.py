"""Decides whether a repeat was meant and, if it was not, says why it happened."""

import re
from typing import NamedTuple

from specaudit.adapters.common import repeats
from specaudit.adapters.common.transcript import Cause, Verdict
from specaudit.adapters.otlp import conventions, messages
from specaudit.adapters.otlp.contexts import Context, Made, Task
from specaudit.adapters.otlp.sessions import is_random
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.traces import CRASH, Run

_DROP_TWINS = "have the tool drop a call that equals one it has just made"
_RETRY_WORDS = re.compile(r"(?i)try again|retry|feedback|invalid|failed|rejected")


class Judgement(NamedTuple):
    """A verdict on two calls, were their args equal."""

    verdict: Verdict
    cause: Cause | None = None
    is_rerun: bool = False  # work was done again, which suggests a repeat whatever the args


_MEANT = Judgement("meant")


def _rerun(why: str, remedy: str | None = repeats.ASK_FIRST) -> Judgement:
    return Judgement("unmeant", Cause(why, remedy), is_rerun=True)


def _parallel(who: str) -> Judgement:
    return Judgement("unmeant", Cause(f"{who} made the same call", repeats.AFTER_THE_CHOICE))


def _unexplained(why: str, remedy: str = repeats.ASK_FIRST) -> Judgement:
    return Judgement("unexplained", Cause(why, remedy))


def judge(earlier: Made, later: Made, *, is_forgotten: bool) -> Judgement:
    """How a call stands to an earlier one in its session."""
    first, again = earlier.context, later.context
    if _are_twins(earlier, later):
        return _unexplained("the model asked for it twice in one turn", _DROP_TWINS)
    if first.task and again.task and (found := _by_graph(earlier, later, is_forgotten)):
        return found
    if again.tree.rerun_by and first.tree is not again.tree:
        return _rerun(f"{again.tree.rerun_by} ran {again.tree.root.name} again")
    if is_same_call(earlier, later):
        return _same_call(first, again)
    if is_forgotten:
        return _forgotten(earlier, again)
    if first.run is again.run:
        return _in_one_run(earlier, later)
    if first.span.trace == again.span.trace:
        return _in_one_trace(earlier, later)
    if again.tree.is_resume and not again.task:
        return _after_a_resume(earlier, later)
    return _in_a_later_trace(earlier, again)


def is_same_call(earlier: Made, later: Made) -> bool:
    """Whether both are runs of what a model asked for once."""
    call_id = later.attempt.call_id
    if call_id is None or call_id != earlier.attempt.call_id:
        return False
    asker = later.attempt.asker or later.turn
    return is_random(call_id) or asker in (earlier.attempt.asker or earlier.turn, None)


def _are_twins(earlier: Made, later: Made) -> bool:
    first, again = earlier.context, later.context
    if first.run is not again.run or earlier.turn is not later.turn:
        return False
    if later.turn is None:  # with no spans of models, a step stands for a turn
        step = again.span.parent
        is_one_step = step is not None and step.role == "step" and first.span.parent is step
        return is_one_step and not first.span.failure
    if earlier.call.outcome == "failed":
        return False
    if earlier.attempt.call_id and later.attempt.call_id:
        return earlier.attempt.call_id != later.attempt.call_id
    asked = messages.requests(later.turn)
    if asked is None:
        return not again.task and not first.span.failure
    return sum(request.tool == later.attempt.tool for request in asked) > 1


def _by_graph(earlier: Made, later: Made, is_forgotten: bool) -> Judgement | None:
    """What LangGraph's tasks and steps explain."""
    first, again = earlier.context.task, later.context.task
    if first is None or again is None or first is again:
        return None
    if is_forgotten:
        tries = {task.node.task: task for task in first.outwards()}
        rerun = next((task for task in again.outwards() if task.node.task in tries), None)
        if rerun and tries[rerun.node.task] is not rerun:
            return _task_rerun(tries[rerun.node.task], rerun, earlier.context)
        is_later_trace = earlier.context.tree is not later.context.tree
        if is_later_trace and later.context.session.steps.was_rewound:
            return _rerun("run again by time travel")
    if first.step and first.step is again.step:
        return _parallel(f"a parallel task, {first.node.name},")
    name = again.node.name
    is_same_node = first.context.parent is again.context.parent and first.node.name == name
    if is_forgotten or not is_same_node or later.attempt.call_id or not first.step:
        return None
    if len(first.step.nodes) > 1:
        why = f"an uneven join ran {name} once for each branch that reached it"
        return _rerun(why, "give the node defer=True, or add one edge from all its sources")
    return _unexplained(f"the graph came back to {name}")


def _task_rerun(first: Task, again: Task, call: Context) -> Judgement:
    span = first.context.span
    verb = "a retry" if span.trace == again.context.span.trace else "a resume"
    if conventions.is_paused(span):
        why, remedy = "an interrupt", repeats.AFTER_INTERRUPT
    elif call.span.failure:
        why, remedy = "the call failed", repeats.RETRY_REFUSALS
    elif culprit := next((one for one in span.children if one.tool and one.failure), None):
        why, remedy = f"a failed sibling, {culprit.tool}", repeats.APART_FROM_SIBLING
    elif span.failure:
        why, remedy = "an error", repeats.APART_FROM_SIBLING
    elif call.session.steps.was_rewound:
        why, remedy = "time travel", repeats.ASK_FIRST
    else:
        why, remedy = "its result was lost", repeats.ASK_FIRST
    return _rerun(f"{verb} ran {again.node.name} again, after {why}", remedy)


def _same_call(first: Context, again: Context) -> Judgement:
    if first.tree is not again.tree:
        return _rerun("a saved run was resumed twice, or replayed", "resume a saved run only once")
    if "mcp.method.name" in again.span.attributes:
        return _rerun("the MCP client sent tools/call again", "turn off the client's retries")
    return _rerun("a retry of the call by the framework", repeats.RETRY_REFUSALS)


def _forgotten(earlier: Made, again: Context) -> Judgement:
    """The earlier call's success, if it had one, never reached whoever made the later one."""
    first = earlier.context
    if first.tree.was_rewound and first.tree is not again.tree:
        return _rerun("the session was rewound, and the turn was run again")
    if first.tree.root.failure is CRASH and first.tree is not again.tree:
        return _rerun("the job was run again, after a crash")
    if first.span.end > again.span.start:
        return _parallel("parallel work")
    if earlier.call.outcome != "ok":
        return _rerun("a retry, after the call failed", repeats.RETRY_REFUSALS)
    outer: Span | None = first.span
    while outer:
        if conventions.is_paused(outer):
            return _rerun(f"a resume ran {outer.name} again", repeats.AFTER_INTERRUPT)
        if outer.failure and outer.end <= again.span.start:
            return _rerun(f"a retry, after {outer.name} failed", repeats.OUT_OF_THE_RETRY)
        outer = outer.parent
    return _parallel("parallel work")


def _in_one_run(earlier: Made, later: Made) -> Judgement:
    """One run that makes both calls in turn means both, unless something went wrong between."""
    first, again = earlier.context, later.context
    sent_back, failure = again.run.sent_back, again.session.failure
    if sent_back and sent_back[0] > first.order:
        return _rerun(*sent_back[1])
    if failure and failure[0] > first.order:
        return _unexplained(f"it was made again after {failure[1]} failed")
    guardrails = (
        one.attributes.get("gen_ai.guardrail.name", one.name) for one in first.span.children
    )
    if any(str(name).startswith("Tool output (") for name in guardrails):
        return _unexplained("a guardrail may have kept the first result from the model")
    if (last_try := again.run.last_try) and later.numbered:
        asked = last_try.times_asked(later.attempt.tool, conventions.given(again.span))
        if asked <= later.numbered.nth and last_try.retry:
            return _rerun(last_try.retry, repeats.OUT_OF_THE_RETRY)
        if asked <= later.numbered.nth:
            return _unexplained("CrewAI ran the task again, or the model asked twice in one turn")
    return _MEANT


def _in_one_trace(earlier: Made, later: Made) -> Judgement:
    """Two runs for one request. Only a person who spoke between them can have meant both."""
    first, again = earlier.context.run, later.context.run
    if first.name == again.name and again.history and again.history.retry:
        return _rerun(again.history.retry, repeats.OUT_OF_THE_RETRY)
    if first.name == again.name and first.span.failure:
        return _rerun(f"a retry, after {first.name} failed", repeats.OUT_OF_THE_RETRY)
    if not (first.is_agent or again.is_agent) and first.span.parent is not again.span.parent:
        return _in_one_run(earlier, later)  # a workflow and its child, or a graph and its subgraph
    if _is_delegated_again(earlier.context, later.context):
        return _in_one_run(earlier, later)
    if first.name != again.name:
        return _another_agent(first, again)
    is_asked_again = again.prompt != first.prompt and not _RETRY_WORDS.search(str(again.prompt))
    if is_asked_again and _knows(again, earlier):
        return _MEANT
    return _unexplained(f"{again.name} ran again for the same request", repeats.AFTER_THE_CHOICE)


def _is_delegated_again(first: Context, again: Context) -> bool:
    """Whether an agent that had a sub-agent's answer gave it the same job in a later turn."""
    before, job = _tool_around(first), _tool_around(again)
    if not (before and job and before.run is job.run and job.run.turn):
        return False
    is_same_job = conventions.given(before.span) == conventions.given(job.span)
    return is_same_job and job.run.turn.start > before.span.start


def _tool_around(call: Context) -> Context | None:
    outer = call.parent
    while outer and not outer.span.tool:
        outer = outer.parent
    return outer


def _after_a_resume(earlier: Made, later: Made) -> Judgement:
    first, again = earlier.context.run, later.context.run
    if first.name != again.name:
        return _another_agent(first, again)
    is_last = first is earlier.context.tree.last_run
    if first.models and not is_last and messages.requests(first.models[-1]) == []:
        return _rerun(f"a resume ran {first.name} again, though it had finished")
    return _in_one_run(earlier, later)


def _another_agent(first: Run, again: Run) -> Judgement:
    why = f"the work was handed from {first.name} to {again.name}, and each made the call"
    return _unexplained(why, "give the tool to one agent only")


def _in_a_later_trace(earlier: Made, again: Context) -> Judgement:
    """A later turn of a conversation is a person asking again, unless it shows otherwise."""
    tree, run = earlier.context.tree, again.tree.run
    prompts = tree.prompt, again.tree.prompt
    if tree.has_failed and (prompts[0] == prompts[1] or None in prompts):
        return _rerun("the job was run again, after it failed", repeats.OUT_OF_THE_RETRY)
    if again.task or not (run and run.history) or _knows(run, earlier):
        return _MEANT
    if tree.run is not earlier.context.run and len(run.history.prompts) > 1:
        return _MEANT  # the first agent knows of the turn, though not of other agents' calls
    if prompts[0] == prompts[1]:
        return _rerun("the turn was run again as if for the first time, as after a rewind")
    return _unexplained("the model's messages did not hold the earlier call")


def _knows(run: Run, earlier: Made) -> bool:
    """Whether a run's model was told of a call."""
    args = conventions.given(earlier.context.span)
    return run.history is not None and run.history.times_asked(earlier.attempt.tool, args) > 0
