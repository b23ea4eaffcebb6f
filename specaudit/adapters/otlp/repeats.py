"""Finds the earlier call that a call repeats, and decides from the trace whether that was meant.

`Comparisons` finds the earlier call, and `_explain` weighs the evidence. `common.repeats` defines
the verdicts, and what it means for a call to be forgotten. Here `first` and `again` are the spans
of the two calls.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Earlier, Memory, Repeats, judge
from specaudit.adapters.common.transcript import Call, Cause, Transcript, Verdict
from specaudit.adapters.otlp import attributes, messages
from specaudit.adapters.otlp.frameworks import pattern
from specaudit.adapters.otlp.langgraph import Task
from specaudit.adapters.otlp.sessions import Session, is_random
from specaudit.adapters.otlp.spans import CRASH, Span
from specaudit.adapters.otlp.trees import Run

_DROP_EQUAL_CALLS = "have the tool drop a call that equals one it has just made"
_FAILED_RUN = Cause("an earlier run made the same call and failed", repeats.OUT_OF_THE_RETRY)
_RETRY_WORDS = re.compile(r"(?i)try again|retry|feedback|invalid|failed|rejected")


class Judgement(Struct, frozen=True):
    """The verdict on two calls, supposing that their args are equal."""

    verdict: Verdict
    cause: Cause | None = None
    rerun: Cause | None = None  # the same, if work was done again: a sign whatever the args


_MEANT = Judgement("meant")
_PRESUMED_MEANT = Judgement("meant")  # the spans lack the messages that would confirm it


class Comparisons:
    """Compares each call with earlier ones: by its args, in other words, or by its id alone."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._repeats: Repeats[Span] = Repeats()
        self._in_failed_runs: dict[tuple[str, str], Span] = {}  # by effect and identity
        self._by_call_id: dict[tuple[Session, str, str | None], Span] = {}  # calls with no args

    def add(self, span: Span, call: Call, memory: Memory) -> None:
        """Pass a verdict on `call`, which is the first try inside a tool's span."""
        tree, lacks_args = span.tree, call.is_incomparable
        # Calls with no args are numbered as if all were equal, which shows what may be a rerun.
        numbered = span.numbered = replace(call, identity="") if lacks_args else call
        memory.number(numbered)
        earlier = self._repeats.add(numbered, span, tree.session)
        failed = self._in_failed_run(span, numbered) if tree.is_anonymous else None
        if lacks_args:
            self._without_args(span, call, earlier, _FAILED_RUN if failed else None)
            return
        if earlier:
            self._with_equal_args(span, call, earlier)
        elif failed:
            judge(call, "unexplained", failed.call, _FAILED_RUN)
        self._in_other_words(span, call)

    def _in_failed_run(self, again: Span, numbered: Call) -> Span | None:
        """An equal call in another session that failed, where no prompts tell the two apart."""
        key, tree = (numbered.tool.effect, numbered.identity), again.tree
        first = self._in_failed_runs.get(key)
        if tree.has_failed or again.failure:
            self._in_failed_runs[key] = again
        if first is None or first.tree.session is tree.session or tree.root.role == "workflow":
            return None
        return None if tree.prompt and first.tree.prompt else first

    def _with_equal_args(self, span: Span, call: Call, earlier: Earlier[Span]) -> None:
        found = _explain(earlier.context, span, earlier.is_forgotten)
        judge(call, found.verdict, earlier.context.call, found.cause)
        is_cut = span.lost_attributes or attributes.metadata(span) is attributes.CUT_METADATA
        if found.verdict == "meant" and is_cut:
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

    def _in_other_words(self, again: Span, call: Call) -> None:
        """Look for the call, reworded, among those of an earlier run of the same work."""
        session, task, run = again.tree.session, again.task, again.run
        if run.last_try and run.last_try.retry:  # the task was begun again, inside the same span
            again.restarts += bool(_times_asked(run.last_try, again))
        if task and task.is_tried_again:
            twin = self._repeats.reworded(call, again, task.id, task)
        else:
            # A restart begins a new run of the work, and so does a call that got no answer.
            this_run = again.restarts, session.unanswered.get(call.tool.effect)
            so_far = call.verdict, call.earlier
            twin = self._repeats.reworded(call, again, (session, run.prompt), this_run)
            if twin and twin.context.restarts == again.restarts and twin.call.outcome != "unknown":
                call.verdict, call.earlier = so_far  # the unanswered call was a third one
                return
        if twin:
            is_forgotten = twin.context.run is not run or twin.call.outcome != "ok"
            judge(call, "reworded", twin.call, _explain(twin.context, again, is_forgotten).rerun)

    def _without_args(
        self, again: Span, call: Call, earlier: Earlier[Span] | None, sign: Cause | None
    ) -> None:
        """With no args, only an equal call id proves a repeat. A rerun can only suggest one."""
        session, effect = again.tree.session, call.tool.effect
        key = session, effect, again.call_id
        same_id, self._by_call_id[key] = self._by_call_id.get(key), again
        if same_id and _were_asked_once(same_id, again):
            judge(call, "unmeant", same_id.call, _explain(same_id, again, True).cause)
            session.unanswered.pop(effect, None)
            return
        if unanswered := session.unanswered.get(effect):
            sign = _explain(unanswered, again, True).rerun
        elif earlier and earlier.call.outcome != "failed":
            sign = _explain(earlier.context, again, earlier.is_forgotten).rerun
        self._transcript.lacks_args(
            call, sign.why if sign and not call.tool.entry.keyless else None
        )


def _rerun(why: str, remedy: str | None = repeats.ASK_FIRST) -> Judgement:
    return Judgement("unmeant", Cause(why, remedy), Cause(why, remedy))


def _parallel(who: str) -> Judgement:
    return Judgement("unmeant", Cause(f"{who} made the same call", repeats.AFTER_THE_CHOICE))


def _unexplained(why: str, remedy: str = repeats.ASK_FIRST) -> Judgement:
    return Judgement("unexplained", Cause(why, remedy))


def _explain(first: Span, again: Span, is_forgotten: bool) -> Judgement:
    """Why a call follows an earlier one in its session. More specific evidence comes first."""
    if first.run is again.run and first.turn is again.turn and _were_asked_together(first, again):
        return _unexplained("the model asked for it twice in one turn", _DROP_EQUAL_CALLS)
    if again.task and (found := _by_graph(first, again, is_forgotten)):
        return found
    if again.tree.rerun_by and first.tree is not again.tree:
        return _rerun(f"{again.tree.rerun_by} ran {again.tree.root.name} again")
    if _were_asked_once(first, again):
        return _same_call_id(first, again)
    if is_forgotten:
        return _forgotten(first, again)
    if first.run is again.run:
        return _in_one_run(first, again)
    if first.trace == again.trace:
        return _in_one_trace(first, again)
    if again.tree.is_resume and not again.task:
        return _after_a_resume(first, again)
    return _in_a_later_trace(first, again)


def _were_asked_once(first: Span, again: Span) -> bool:
    """Whether both are runs of what a model asked for once."""
    if again.call_id is None or again.call_id != first.call_id:
        return False
    return is_random(again.call_id) or again.asked_in in (first.asked_in, None)


def _were_asked_together(first: Span, again: Span) -> bool:
    """Whether one reply of the model asked for both of two calls that follow it."""
    if again.turn is None:  # with no spans of models, a step stands for a turn
        step = again.parent
        return bool(step and step.role == "step" and first.parent is step and not first.failure)
    if first.call.outcome == "failed":
        return False
    if first.call_id and again.call_id:
        return first.call_id != again.call_id
    if again.turn.requests is None:
        return not again.task and not first.failure
    return _times_requested(again) > 1


def _by_graph(first: Span, again: Span, is_forgotten: bool) -> Judgement | None:
    """What LangGraph's tasks and steps explain."""
    before, task = first.task, again.task
    if before is None or task is None or before is task:
        return None
    if is_forgotten:
        tries = {one.id: one for one in before.outwards()}
        rerun = next((one for one in task.outwards() if one.id in tries), None)
        if rerun and tries[rerun.id] is not rerun:
            return _task_rerun(tries[rerun.id].span, rerun, first)
        if first.tree is not again.tree and again.tree.session.thread.was_rewound:
            return _rerun("run again by time travel")
    if before.step and before.step is task.step:
        return _parallel(f"a parallel task, {before.node},")
    is_same_node = before.span.parent is task.span.parent and before.node == task.node
    if is_forgotten or not is_same_node or again.call_id or not before.step:
        return None
    if len(before.step.nodes) > 1:
        why = f"an uneven join ran {task.node} once for each branch that reached it"
        return _rerun(why, "give the node defer=True, or add one edge from all its sources")
    return _unexplained(f"the graph came back to {task.node}")


def _task_rerun(first_try: Span, rerun: Task, call: Span) -> Judgement:
    """Why LangGraph ran a task again. `call` was made in the first try."""
    verb = "a retry" if first_try.trace == rerun.span.trace else "a resume"
    if attributes.is_paused(first_try):
        why, remedy = "an interrupt", repeats.AFTER_INTERRUPT
    elif call.failure:
        why, remedy = "the call failed", repeats.RETRY_REFUSALS
    elif culprit := next((one for one in first_try.children if one.tool and one.failure), None):
        why, remedy = f"a failed sibling, {culprit.tool}", repeats.APART_FROM_SIBLING
    elif first_try.failure:
        why, remedy = "an error", repeats.APART_FROM_SIBLING
    elif call.tree.session.thread.was_rewound:
        why, remedy = "time travel", repeats.ASK_FIRST
    else:
        why, remedy = "its result was lost", repeats.ASK_FIRST
    return _rerun(f"{verb} ran {rerun.node} again, after {why}", remedy)


def _same_call_id(first: Span, again: Span) -> Judgement:
    if first.tree is not again.tree:
        return _rerun("a saved run was resumed twice, or replayed", "resume a saved run only once")
    if again.keys.is_mcp:
        return _rerun("the MCP client sent tools/call again", "turn off the client's retries")
    return _rerun("a retry of the call by the framework", repeats.RETRY_REFUSALS)


def _forgotten(first: Span, again: Span) -> Judgement:
    """The earlier call's success, if it had one, never reached whoever made the later one."""
    if first.tree is not again.tree and first.tree.was_rewound:
        return _rerun("the session was rewound, and the turn was run again")
    if first.tree is not again.tree and first.tree.root.failure is CRASH:
        return _rerun("the job was run again, after a crash")
    if first.end > again.start:
        return _parallel("parallel work")
    if first.call.outcome != "ok":
        return _rerun("a retry, after the call failed", repeats.RETRY_REFUSALS)
    for outer in (first, *first.ancestors()):
        if attributes.is_paused(outer):
            return _rerun(f"a resume ran {outer.name} again", repeats.AFTER_INTERRUPT)
        if outer.failure and outer.end <= again.start:
            return _rerun(f"a retry, after {outer.name} failed", repeats.OUT_OF_THE_RETRY)
    return _parallel("parallel work")


def _in_one_run(first: Span, again: Span) -> Judgement:
    """One run that makes both calls in turn means both, unless something went wrong between."""
    run, failure = again.run, again.tree.session.failure
    if run.rejection and run.rejection[0] > first.order:
        return _rerun(*run.rejection[1])
    if failure and failure.end_order > first.order:
        return _unexplained(f"it was made again after {failure.tool or failure.name} failed")
    for inner in first.children:
        name = str(inner.attributes.get("gen_ai.guardrail.name", inner.name))
        if pattern("result_guard").match(name):
            return _unexplained("a guardrail may have kept the first result from the model")
    if again.turn and again.turn is not first.turn and _was_asked_unknowingly(again, again.turn):
        return _unexplained("the model asked again, and could not see the first result")
    # More calls than a task's last try asked for mean that there was an earlier try.
    if run.last_try and again.numbered and _times_asked(run.last_try, again) <= again.numbered.nth:
        if run.last_try.retry:
            return _rerun(run.last_try.retry, repeats.OUT_OF_THE_RETRY)
        return _unexplained("CrewAI ran the task again, or the model asked twice in one turn")
    return _MEANT


def _was_asked_unknowingly(span: Span, turn: Span) -> bool:
    """Whether a model asked for a tool while its messages held no earlier call of it.

    A loop written by hand has no agent's span, so only this tells two runs of it apart.
    """
    # A sub-agent always starts afresh. It is its caller who must have known.
    if span.tool_around() or not _times_requested(span):
        return False
    history = messages.history(turn)
    return history is not None and history.times_asked(span.call.tool.name, None) == 0


def _in_one_trace(first: Span, again: Span) -> Judgement:
    """Two runs for one request. Only a person who spoke between them can have meant both."""
    before, run = first.run, again.run
    if before.name == run.name and run.history and run.history.retry:
        return _rerun(run.history.retry, repeats.OUT_OF_THE_RETRY)
    if before.name == run.name and before.span.failure:
        return _rerun(f"a retry, after {run.name} failed", repeats.OUT_OF_THE_RETRY)
    if not (before.is_agent or run.is_agent) and before.span.parent is not run.span.parent:
        return _in_one_run(first, again)  # a workflow and its child, or a graph and its subgraph
    if _is_delegated_again(first.tool_around(), again.tool_around()):
        return _in_one_run(first, again)
    if before.name != run.name:
        return _another_agent(before, run)
    is_asked_again = run.prompt != before.prompt and not _RETRY_WORDS.search(str(run.prompt))
    if is_asked_again and run.history and _times_asked(run.history, first):
        return _MEANT
    return _unexplained(f"{run.name} ran again for the same request", repeats.AFTER_THE_CHOICE)


def _is_delegated_again(before: Span | None, job: Span | None) -> bool:
    """Whether an agent that had a sub-agent's answer gave it the same job in a later turn."""
    if not (before and job and before.run is job.run and job.run.turn):
        return False
    is_same_job = attributes.input_of(before) == attributes.input_of(job)
    return is_same_job and job.run.turn.start > before.start


def _after_a_resume(first: Span, again: Span) -> Judgement:
    before = first.run
    if before.name != again.run.name:
        return _another_agent(before, again.run)
    if before is not first.tree.last_run and before.models and before.models[-1].requests == []:
        return _rerun(f"a resume ran {before.name} again, though it had finished")
    return _in_one_run(first, again)


def _another_agent(before: Run, run: Run) -> Judgement:
    why = f"the work was handed from {before.name} to {run.name}, and each made the call"
    return _unexplained(why, "give the tool to one agent only")


def _in_a_later_trace(first: Span, again: Span) -> Judgement:
    """A later turn of a conversation is a person asking again, unless it shows otherwise."""
    run, prompts = again.tree.run, (first.tree.prompt, again.tree.prompt)
    if first.tree.has_failed and (prompts[0] == prompts[1] or None in prompts):
        return _rerun("the job was run again, after it failed", repeats.OUT_OF_THE_RETRY)
    if again.task:
        return _MEANT  # the graph was given new input
    if run is None and not again.run.is_agent:
        return _unexplained("a later trace of the session made it again, and shows no agent")
    if run is None or run.history is None:
        return _PRESUMED_MEANT
    if _times_asked(run.history, first):
        return _MEANT
    if first.tree.run is not first.run and len(run.history.prompts) > 1:
        return _MEANT  # the first agent knows of the turn, though not of other agents' calls
    if prompts[0] == prompts[1]:
        return _rerun("the turn was run again as if for the first time, as after a rewind")
    return _unexplained("the model's messages did not hold the earlier call")


def _times_asked(history: messages.History, span: Span) -> int:
    """How often the model's own earlier messages hold a call."""
    return history.times_asked(span.call.tool.name, attributes.input_of(span))


def _times_requested(span: Span) -> int:
    """How often the reply that came last before a call asks for its tool."""
    requests = span.turn.requests if span.turn else None
    return sum(request.tool == span.call.tool.name for request in requests or ())
