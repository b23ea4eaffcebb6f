"""Finds the earlier call that a call may repeat: with equal args, in other words, or with none."""

from collections import Counter
from dataclasses import replace

from specaudit.adapters.common.repeats import OUT_OF_THE_RETRY, Earlier, Memory, Repeats, judge
from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.transcript import Call, Cause, Transcript
from specaudit.adapters.otlp import conventions, verdicts
from specaudit.adapters.otlp.contexts import Made, Session

_FAILED_RUN = Cause("an earlier run made the same call and failed", OUT_OF_THE_RETRY)


class Comparisons:
    """The calls so far that matter."""

    def __init__(self, transcript: Transcript, tries: Counter[str]) -> None:
        self._transcript = transcript
        self._tries = tries  # of each LangGraph task
        self._repeats: Repeats[Made] = Repeats()
        self._in_failed_runs: dict[tuple[str, str], Made] = {}
        # Of calls with no args:
        self._by_id: dict[tuple[Session, str, str | None], Made] = {}
        self._in_doubt: dict[tuple[Session, str], Made] = {}

    def add(self, made: Made, call: Call, memory: Memory) -> None:
        """Pass a verdict on `call`, which is the first try inside a tool's span."""
        tree = made.context.tree
        is_blind = isinstance(call.args, Unreadable) and call.tool.entry.identity is None
        numbered = made.numbered = replace(call, identity="") if is_blind else call
        memory.number(numbered)
        earlier = self._repeats.add(numbered, made, made.context.session)
        if is_blind:
            self._without_args(made, call, earlier)
        else:
            if earlier:
                self._with_equal_args(made, call, earlier)
            elif self._in_failed_runs and (failed := self._in_failed_run(made, numbered)):
                judge(call, "unexplained", failed.call, _FAILED_RUN)
            self._in_other_words(made, call)
        if tree.is_anonymous and (tree.has_failed or made.context.span.failure):
            self._in_failed_runs[call.tool.effect, numbered.identity] = made

    def doubt(self, made: Made) -> None:
        """Note a call that has ended, and may or may not have been applied."""
        session, effect = made.context.session, made.call.tool.effect
        session.doubts[effect] += 1
        self._in_doubt[session, effect] = made

    def _with_equal_args(self, made: Made, call: Call, earlier: Earlier[Made]) -> None:
        found = verdicts.judge(earlier.context, made, is_forgotten=earlier.is_forgotten)
        judge(call, found.verdict, earlier.context.call, found.cause)
        span = made.context.span
        is_cut = span.lost_attributes or conventions.metadata(span).get("cut")
        if found.verdict == "meant" and is_cut:
            message = (
                f"{call.tool.name!r} was called again with equal args, but the attributes that "
                f"would show why are cut short; {conventions.RAISE_LIMIT}"
            )
            self._transcript.complain(call.place, message)

    def _in_failed_run(self, made: Made, numbered: Call) -> Made | None:
        """An equal call by a run that this one may be a retry of, with no prompts to tell."""
        earlier = self._in_failed_runs.get((numbered.tool.effect, numbered.identity))
        tree = made.context.tree
        if earlier is None or not tree.is_anonymous or tree.root.role == "workflow":
            return None
        is_apart = earlier.context.session is not made.context.session
        return earlier if is_apart and not (tree.prompt and earlier.context.tree.prompt) else None

    def _in_other_words(self, made: Made, call: Call) -> None:
        """Look for the call among those of an earlier run of the same work."""
        context, before = made.context, call.repeat
        session, task, last_try = context.session, context.task, context.run.last_try
        if last_try and last_try.retry:
            made.restarts += (
                last_try.times_asked(call.tool.name, conventions.given(context.span)) > 0
            )
        if task and self._tries[task.node.task] > 1:
            twin = self._repeats.reworded(call, made, task.node.task, task)
        else:
            nth_run = made.restarts, session.doubts.get(call.tool.effect)
            twin = self._repeats.reworded(call, made, (session, context.run.prompt), nth_run)
            if twin and twin.context.restarts == made.restarts and twin.call.outcome != "unknown":
                twin, call.repeat = None, before  # another call failed between them
        if twin:
            is_forgotten = twin.context.context.run is not context.run or twin.call.outcome != "ok"
            found = verdicts.judge(twin.context, made, is_forgotten=is_forgotten)
            judge(call, "reworded", twin.call, found.cause if found.is_rerun else None)

    def _without_args(self, made: Made, call: Call, earlier: Earlier[Made] | None) -> None:
        """Only a call's id can show a repeat, and a rerun can only suggest one."""
        session, effect = made.context.session, call.tool.effect
        key = session, effect, made.attempt.call_id
        same, self._by_id[key] = self._by_id.get(key), made
        if same and verdicts.is_same_call(same, made):
            judge(call, "unmeant", same.call, verdicts.judge(same, made, is_forgotten=True).cause)
            self._in_doubt.pop((session, effect), None)
            return
        if doubted := self._in_doubt.get((session, effect)):
            earlier = Earlier(doubted.call, doubted, True)
        sign = None
        if earlier and earlier.call.outcome != "failed":
            found = verdicts.judge(earlier.context, made, is_forgotten=earlier.is_forgotten)
            sign = found.cause if found.is_rerun else None
        elif made.numbered and self._in_failed_run(made, made.numbered):
            sign = _FAILED_RUN
        entry = call.tool.entry
        self._transcript.lacks_args(call, sign.why if sign and not entry.keyless else None)
