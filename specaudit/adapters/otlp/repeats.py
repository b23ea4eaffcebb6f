"""Finds the earlier call that a call repeats, and decides from the trace whether that was meant.

`Comparisons` finds the earlier call, and `_explain` weighs the evidence. `common.repeats` defines
the verdicts, and what it means for a call to be forgotten.
"""

import re
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Earlier, Memory, Repeats, judge
from specaudit.adapters.common.transcript import Call, Cause, Transcript, Verdict
from specaudit.adapters.otlp import attributes, frameworks, messages
from specaudit.adapters.otlp.contexts import Context, Session, Task, TracedCall
from specaudit.adapters.otlp.sessions import is_random
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import CRASH, Run

_DROP_EQUAL_CALLS = "have the tool drop a call that equals one it has just made"
_FAILED_RUN = Cause("an earlier run made the same call and failed", repeats.OUT_OF_THE_RETRY)
_RETRY_WORDS = re.compile(r"(?i)try again|retry|feedback|invalid|failed|rejected")


class Judgement(Struct, frozen=True):
    """The verdict on two calls, supposing that their args are equal."""

    verdict: Verdict
    cause: Cause | None = None
    is_rerun: bool = False  # work was done again, which suggests a repeat whatever the args


_MEANT = Judgement("meant")
_PRESUMED_MEANT = Judgement("meant")  # the spans lack the messages that would confirm it


class Comparisons:
    """Compares each call with earlier ones: by its args, in other words, or by its id alone."""

    def __init__(self, transcript: Transcript, tries: Counter[str]) -> None:
        self._transcript = transcript
        self._tries = tries  # how often each LangGraph task ran
        self._repeats: Repeats[TracedCall] = Repeats()
        self._in_failed_runs: dict[tuple[str, str], TracedCall] = {}  # by effect and identity
        # These two serve calls that have no args. Their keys start with a session and an effect.
        self._by_call_id: dict[tuple[Session, str, str | None], TracedCall] = {}
        self._last_unknown: dict[tuple[Session, str], TracedCall] = {}

    def add(self, traced: TracedCall, call: Call, memory: Memory) -> None:
        """Pass a verdict on `call`, which is the first try inside a tool's span."""
        context = traced.context
        lacks_args = call.is_incomparable
        # Calls with no args are numbered as if all were equal, which shows what may be a rerun.
        numbered = traced.numbered = replace(call, identity="") if lacks_args else call
        memory.number(numbered)
        earlier = self._repeats.add(numbered, traced, context.session)
        if lacks_args:
            self._without_args(traced, call, earlier)
        else:
            if earlier:
                self._with_equal_args(traced, call, earlier)
            elif self._in_failed_runs and (failed := self._in_failed_run(traced, numbered)):
                judge(call, "unexplained", failed.call, _FAILED_RUN)
            self._in_other_words(traced, call)
        if context.tree.is_anonymous and (context.tree.has_failed or context.span.failure):
            self._in_failed_runs[call.tool.effect, numbered.identity] = traced

    def note_unknown_outcome(self, traced: TracedCall) -> None:
        """Remember a call that has ended, and may or may not have been applied."""
        session, effect = traced.context.session, traced.call.tool.effect
        session.unknown_outcomes[effect] += 1
        self._last_unknown[session, effect] = traced

    def _with_equal_args(self, later: TracedCall, call: Call, earlier: Earlier[TracedCall]) -> None:
        found = _explain(earlier.context, later, is_forgotten=earlier.is_forgotten)
        judge(call, found.verdict, earlier.context.call, found.cause)
        span = later.context.span
        if found.verdict == "meant" and (span.lost_attributes or attributes.has_cut_metadata(span)):
            message = (
                f"{call.tool.name!r} was called again with equal args, but the attributes that "
                f"would show why are cut short; {attributes.RAISE_LIMIT}"
            )
            self._transcript.complain(call.place, message)
        elif found is _PRESUMED_MEANT:
            self._transcript.add_blind_spot(
                f"whether a later turn asked for {call.tool.name} again on purpose; turn on the "
                "instrumentation's capture of the model's messages"
            )

    def _in_failed_run(self, later: TracedCall, numbered: Call) -> TracedCall | None:
        """An equal call in another session that failed, where no prompts tell the two apart."""
        earlier = self._in_failed_runs.get((numbered.tool.effect, numbered.identity))
        tree = later.context.tree
        if earlier is None or not tree.is_anonymous or tree.root.role == "workflow":
            return None
        is_apart = earlier.context.session is not later.context.session
        return earlier if is_apart and not (tree.prompt and earlier.context.tree.prompt) else None

    def _in_other_words(self, later: TracedCall, call: Call) -> None:
        """Look for the call, reworded, among those of an earlier run of the same work."""
        context, verdict_so_far = later.context, (call.verdict, call.earlier)
        session, task, last_try = context.session, context.task, context.run.last_try
        if last_try and last_try.retry:  # CrewAI began the task again, inside the same span
            is_of_last_try = last_try.times_asked(call.tool.name, attributes.input_of(context.span))
            later.restarts += bool(is_of_last_try)
        if task and self._tries[task.node.task] > 1:
            twin = self._repeats.reworded(call, later, task.node.task, task)
        else:
            # A restart begins a new run of the work, and so does a call that got no answer.
            run = later.restarts, session.unknown_outcomes.get(call.tool.effect)
            twin = self._repeats.reworded(call, later, (session, context.run.prompt), run)
            if twin and twin.context.restarts == later.restarts and twin.call.outcome != "unknown":
                twin = None  # the unanswered call was a third one
                call.verdict, call.earlier = verdict_so_far
        if twin:
            earlier = twin.context
            is_forgotten = earlier.context.run is not context.run or twin.call.outcome != "ok"
            found = _explain(earlier, later, is_forgotten=is_forgotten)
            judge(call, "reworded", twin.call, found.cause if found.is_rerun else None)

    def _without_args(
        self, later: TracedCall, call: Call, earlier: Earlier[TracedCall] | None
    ) -> None:
        """With no args, only an equal call id proves a repeat. A rerun can only suggest one."""
        session, effect = later.context.session, call.tool.effect
        key = session, effect, later.attempt.call_id
        same_id, self._by_call_id[key] = self._by_call_id.get(key), later
        if same_id and _were_asked_once(same_id, later):
            judge(call, "unmeant", same_id.call, _explain(same_id, later, is_forgotten=True).cause)
            self._last_unknown.pop((session, effect), None)
            return
        if unknown := self._last_unknown.get((session, effect)):
            earlier = Earlier(unknown.call, unknown, is_forgotten=True)
        sign = None
        if earlier and earlier.call.outcome != "failed":
            found = _explain(earlier.context, later, is_forgotten=earlier.is_forgotten)
            sign = found.cause if found.is_rerun else None
        elif later.numbered and self._in_failed_run(later, later.numbered):
            sign = _FAILED_RUN
        self._transcript.lacks_args(
            call, sign.why if sign and not call.tool.entry.keyless else None
        )


def _rerun(why: str, remedy: str | None = repeats.ASK_FIRST) -> Judgement:
    return Judgement("unmeant", Cause(why, remedy), is_rerun=True)


def _parallel(who: str) -> Judgement:
    return Judgement("unmeant", Cause(f"{who} made the same call", repeats.AFTER_THE_CHOICE))


def _unexplained(why: str, remedy: str = repeats.ASK_FIRST) -> Judgement:
    return Judgement("unexplained", Cause(why, remedy))


def _explain(earlier: TracedCall, later: TracedCall, *, is_forgotten: bool) -> Judgement:
    """Why a call follows an earlier one in its session. More specific evidence comes first."""
    first, again = earlier.context, later.context
    if _were_asked_together(earlier, later):
        return _unexplained("the model asked for it twice in one turn", _DROP_EQUAL_CALLS)
    if first.task and again.task and (found := _by_graph(earlier, later, is_forgotten)):
        return found
    if again.tree.rerun_by and first.tree is not again.tree:
        return _rerun(f"{again.tree.rerun_by} ran {again.tree.root.name} again")
    if _were_asked_once(earlier, later):
        return _same_call_id(first, again)
    if is_forgotten:
        return _forgotten(earlier, again)
    if first.run is again.run:
        return _in_one_run(earlier, later)
    if first.span.trace == again.span.trace:
        return _in_one_trace(earlier, later)
    if again.tree.is_resume and not again.task:
        return _after_a_resume(earlier, later)
    return _in_a_later_trace(earlier, again)


def _were_asked_once(earlier: TracedCall, later: TracedCall) -> bool:
    """Whether both are runs of what a model asked for once."""
    call_id = later.attempt.call_id
    if call_id is None or call_id != earlier.attempt.call_id:
        return False
    turn = later.attempt.asked_in or later.turn
    return is_random(call_id) or turn in (earlier.attempt.asked_in or earlier.turn, None)


def _were_asked_together(earlier: TracedCall, later: TracedCall) -> bool:
    """Whether one reply of the model asked for both calls."""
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


def _by_graph(earlier: TracedCall, later: TracedCall, is_forgotten: bool) -> Judgement | None:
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
    """Why LangGraph ran a task again. `call` was made in the first try."""
    span = first.context.span
    verb = "a retry" if span.trace == again.context.span.trace else "a resume"
    if attributes.is_paused(span):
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


def _same_call_id(first: Context, again: Context) -> Judgement:
    if first.tree is not again.tree:
        return _rerun("a saved run was resumed twice, or replayed", "resume a saved run only once")
    if frameworks.MCP_METHOD in again.span.attributes:
        return _rerun("the MCP client sent tools/call again", "turn off the client's retries")
    return _rerun("a retry of the call by the framework", repeats.RETRY_REFUSALS)


def _forgotten(earlier: TracedCall, again: Context) -> Judgement:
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
        if attributes.is_paused(outer):
            return _rerun(f"a resume ran {outer.name} again", repeats.AFTER_INTERRUPT)
        if outer.failure and outer.end <= again.span.start:
            return _rerun(f"a retry, after {outer.name} failed", repeats.OUT_OF_THE_RETRY)
        outer = outer.parent
    return _parallel("parallel work")


def _in_one_run(earlier: TracedCall, later: TracedCall) -> Judgement:
    """One run that makes both calls in turn means both, unless something went wrong between."""
    first, again = earlier.context, later.context
    rejection, failure = again.run.rejection, again.session.failure
    if rejection and rejection[0] > first.order:
        return _rerun(*rejection[1])
    if failure and failure[0] > first.order:
        return _unexplained(f"it was made again after {failure[1]} failed")
    if any(map(_is_output_guardrail, first.span.children)):
        return _unexplained("a guardrail may have kept the first result from the model")
    if _was_asked_unknowingly(earlier, later):
        return _unexplained("the model asked again, and could not see the first result")
    if (last_try := again.run.last_try) and later.numbered:
        # More calls than the task's last try asked for mean that there was an earlier try.
        asked = last_try.times_asked(later.attempt.tool, attributes.input_of(again.span))
        if asked <= later.numbered.nth and last_try.retry:
            return _rerun(last_try.retry, repeats.OUT_OF_THE_RETRY)
        if asked <= later.numbered.nth:
            return _unexplained("CrewAI ran the task again, or the model asked twice in one turn")
    return _MEANT


def _was_asked_unknowingly(earlier: TracedCall, later: TracedCall) -> bool:
    """Whether a model asked for a tool while its messages held no earlier call of it.

    A loop written by hand has no agent's span, so only this tells two runs of it apart.
    """
    turn, tool = later.turn, later.attempt.tool
    # A sub-agent always starts afresh. It is its caller who must have known.
    if turn is None or turn is earlier.turn or _tool_around(later.context):
        return False
    if all(request.tool != tool for request in messages.requests(turn) or ()):
        return False
    history = messages.history(turn)
    return history is not None and history.times_asked(tool, None) == 0


def _is_output_guardrail(span: Span) -> bool:
    name = span.attributes.get("gen_ai.guardrail.name", span.name)
    return str(name).startswith(frameworks.OPENAI_OUTPUT_GUARDRAIL)


def _in_one_trace(earlier: TracedCall, later: TracedCall) -> Judgement:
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
    is_same_job = attributes.input_of(before.span) == attributes.input_of(job.span)
    return is_same_job and job.run.turn.start > before.span.start


def _tool_around(call: Context) -> Context | None:
    outer = call.parent
    while outer and not outer.span.tool:
        outer = outer.parent
    return outer


def _after_a_resume(earlier: TracedCall, later: TracedCall) -> Judgement:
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


def _in_a_later_trace(earlier: TracedCall, again: Context) -> Judgement:
    """A later turn of a conversation is a person asking again, unless it shows otherwise."""
    tree, run = earlier.context.tree, again.tree.run
    prompts = tree.prompt, again.tree.prompt
    if tree.has_failed and (prompts[0] == prompts[1] or None in prompts):
        return _rerun("the job was run again, after it failed", repeats.OUT_OF_THE_RETRY)
    if again.task:
        return _MEANT  # the graph was given new input
    if run is None and not again.run.is_agent:
        return _unexplained("a later trace of the session made it again, and shows no agent")
    if run is None or run.history is None:
        return _PRESUMED_MEANT
    if _knows(run, earlier):
        return _MEANT
    if tree.run is not earlier.context.run and len(run.history.prompts) > 1:
        return _MEANT  # the first agent knows of the turn, though not of other agents' calls
    if prompts[0] == prompts[1]:
        return _rerun("the turn was run again as if for the first time, as after a rewind")
    return _unexplained("the model's messages did not hold the earlier call")


def _knows(run: Run, earlier: TracedCall) -> bool:
    """Whether a run's model was told of a call."""
    args = attributes.input_of(earlier.context.span)
    return run.history is not None and run.history.times_asked(earlier.attempt.tool, args) > 0
