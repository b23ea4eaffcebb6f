"""The one pass over a history, which turns each event into a step of the graph."""

from collections.abc import Callable, Iterable
from typing import Any

from specaudit.config import Policy
from specaudit.errors import BadLineError, Problem, RefusedError, UnseenError
from specaudit.graph.applications import group_applications
from specaudit.graph.calls import Calls
from specaudit.graph.declarations import Catalogue
from specaudit.graph.lineage import Lineage, settle_fates
from specaudit.graph.metadata import PAGE_LINES, PackedMetadata
from specaudit.graph.model import Branch, Graph, Note, Step, Unit, shared
from specaudit.graph.resources import Resources
from specaudit.journal import events
from specaudit.journal.history import History
from specaudit.redact import safe_prefix

_NOTE_LENGTH = 200  # characters of a note that are kept: it may be a whole model reply


def build_graph(history: History, policy: Policy, live: float | None = None) -> Graph:
    """The closed graph of a history. Lines that make no sense are reported to the history.

    With `live`, a number of seconds, the history is a slice of a running system's.
    """
    builder = GraphBuilder(policy, live)
    builder.add_all(history)
    graph = builder.graph
    del builder  # closing reuses the memory of its indexes
    if not graph.steps and not history.problems:
        message = "there is nothing to audit: no events but headers and declarations"
        history.report(Problem(history.name, None, message))
    return close(graph)


class GraphBuilder:
    """Takes events in order. `close` may be called at any point, and again after more events."""

    def __init__(self, policy: Policy, live: float | None = None) -> None:
        graph = self.graph = Graph(
            trunk=Branch("trunk", None, None, None, PackedMetadata()), live=live
        )
        self.catalogue = Catalogue(policy, is_slice=live is not None)
        self._lineage = Lineage(graph)
        self.actor = self._lineage.actor
        calls, store = Calls(graph, self.catalogue), Resources(graph)
        # The lines that a branch makes. The others are about a unit, or about the journal.
        self._acts: dict[type, Callable[[int, Any, Branch], Step]] = {
            events.Effect: calls.attempt,
            events.Defer: calls.defer,
            events.Compensate: calls.undo,
            events.Result: calls.result,
            events.Write: store.write,
            events.Read: store.read,
            events.Rollback: store.roll_back,
            events.Note: _note,
        }

    def add(self, position: int, event: events.Event) -> Step | None:
        """Record one event, or raise `BadLineError` and change nothing."""
        steps = self.graph.steps
        before = len(steps)
        if rejected := self._add_until_rejected([(position, event)]):
            raise rejected[1]
        return steps[-1] if len(steps) > before else None

    def add_all(self, history: History) -> None:
        """Record every event of a history, and report to it those that make no sense."""
        remaining = iter(history)
        while rejected := self._add_until_rejected(remaining):
            position, error = rejected
            history.report(Problem(*history.locate(position), str(error)))
            if isinstance(error, RefusedError):
                return

    def close(self) -> Graph:
        """Work out fates and applications, as if the journal ended here."""
        return close(self.graph)

    def _add_until_rejected(
        self, lines: Iterable[tuple[int, events.Event]]
    ) -> tuple[int, BadLineError] | None:
        acts, actor, keep = self._acts, self.actor, self.graph.steps.append
        unit_named: Callable[[Any], Unit | None] = self.graph.units.get
        packed = self.graph.trunk.packed
        recent = packed.recent
        for position, line in lines:
            try:
                if (act := acts.get(type(line))) is not None:
                    # Most lines name both, so the general lookup is worth skipping.
                    unit = unit_named(line.unit)
                    branch = None if unit is None else unit.branches.get(line.branch)  # type: ignore[arg-type]
                    if branch is None:
                        branch = actor(line.unit, line.branch)
                    keep(act(position, line, branch))
                elif type(line) is events.Fork:
                    keep(self._lineage.fork(position, line, self.catalogue.reach(line.reach)))
                elif type(line) is events.Merge:
                    keep(self._lineage.merge(position, line))
                else:
                    self._add_preamble(line)
            except UnseenError as error:
                if self.graph.live is None:
                    self.graph.names_the_unseen = True
                    return position, error
                if rejected := self._add_continuation(position, line):
                    return rejected
                continue
            except BadLineError as error:
                return position, error
            recent[position] = line
            if len(recent) >= PAGE_LINES:
                packed.pack()
        return None

    def _add_continuation(
        self, position: int, line: events.Event
    ) -> tuple[int, BadLineError] | None:
        """Record a line of a slice that goes on with work from before it."""
        graph, assume = self.graph, self._lineage.assume_forked
        forks = len(graph.forks)
        graph.names_the_unseen = True
        graph.trunk.packed.recent[position] = line  # an assumed fork needs it, even if it is bad
        if isinstance(line, events.Fork):
            assume(position, line.parent_unit, [line.parent])
        else:
            winners = line.winners if isinstance(line, events.Merge) else [line.branch]
            assume(position, line.unit, winners)
        if len(graph.forks) == forks:  # so it is about a call that came before
            actor = self.actor(line.unit, line.branch)
            if unit := (actor.unit if line.unit is None else graph.units[line.unit]):
                graph.earlier_units.add(unit)
            text = "a result or an undo of a call before the slice"
            line = events.Note(unit=line.unit, branch=line.branch, ts=line.ts, text=text)
        return self._add_until_rejected([(position, line)])

    def _add_preamble(self, line: events.Event) -> None:
        graph = self.graph
        graph.preamble += 1
        if isinstance(line, events.Register):
            self.catalogue.register(line)
        elif isinstance(line, events.Header):
            graph.blind_spots.update(dict.fromkeys(line.blind_spots or ()))
            if line.source is not None:
                graph.sources[line.source] = None


def _note(position: int, line: events.Note, actor: Branch) -> Note:
    text = line.text
    if text is not None and len(text) > _NOTE_LENGTH:
        text = safe_prefix(text, _NOTE_LENGTH)
    return Note(position, actor, text and shared(text))


def close(graph: Graph) -> Graph:
    """Work out fates and applications. It may be done again once an outcome has changed."""
    graph.answers.clear()
    settle_fates(graph)
    group_applications(graph)
    return graph
