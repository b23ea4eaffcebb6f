"""Joins an export with the calls of one effect: it settles outcomes, and finds differences."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter

import msgspec

from specaudit.graph.model import Attempt, Difference, DifferenceKind, Graph, Row, Undo, position_of
from specaudit.graph.slices import Slice, time_span
from specaudit.journal.events import Outcome, seconds
from specaudit.ledger.export import Entry, Export, cell_at, comparable
from specaudit.ledger.times import ALL_TIME, DAY, Clock, Span
from specaudit.text import counted

_BEYOND = 3600  # seconds past an export's last row, from which it may simply have ended
_SAMPLE = 50  # matched rows that set the export's clock
_BEST_FIRST: tuple[Outcome, ...] = ("ok", "unknown", "failed")

Sent = Attempt | Undo
Clue = str | tuple[str, ...]  # a key, or the values of args


class _Claim(msgspec.Struct, eq=False, gc=False):
    """Attempts that the journal takes for one application, or for none. One row should say so."""

    sent: list[Sent]
    outcome: Outcome
    key: str | None
    args: tuple[str, ...] | None
    entry: Entry | None = None

    def is_within(self, span: Span) -> bool:
        return (ts := self.sent[0].ts) is None or span[0] <= seconds(ts) <= span[1]


class Ledger:
    """One effect's export. It is joined with each history in turn, and then concluded."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._effect = export.effect
        self._clock = Clock(export)
        self._has_calls = self._has_matches = False
        self._earlier: dict[Clue | None, Entry | None] = {}  # what earlier histories logged
        # Of the latest history.
        self._claims: list[_Claim] = []
        self._rows: dict[Entry, Row] = {}

    def join(self, graph: Graph) -> None:
        """Correct the outcomes of a closed graph's calls, and add to its `differences`."""
        self._earlier.update((c, old.entry) for old in self._claims for c in (old.key, old.args))
        self._rows = {}
        self._clock.add_history(time_span(graph))
        # Calls that are logged as ok have the first pick of the rows.
        self._claims = sorted(self._claims_of(graph), key=lambda c: _BEST_FIRST.index(c.outcome))
        self._has_calls |= bool(self._claims)
        self._match()
        self._judge(graph)

    def conclude(self, graph: Graph) -> None:
        """Add the rows that no history accounts for to the last one's `differences`."""
        entries, is_inside = self._export.entries, self._clock.is_inside
        is_unmatched = self._has_calls and entries and not self._has_matches
        if is_unmatched and all(is_inside(entry, -DAY) is None for entry in entries):
            self._export.refuse(None, "no row lies near the journal's time; export that period")
        left = [entry for entry in entries if entry.is_applied and not entry.is_taken]
        clues = {clue for entry in left for clue in (entry.key, entry.args) if clue}
        claims: dict[Clue | None, _Claim] = {
            clue: claim
            for claim in reversed(self._claims if clues else [])
            for clue in (claim.key, claim.args)
            if clue in clues
        }
        for entry in left:
            if (certain := is_inside(entry, graph.live or 0)) is None:
                continue
            known = (
                c for c in (entry.key, entry.args) if c and (c in claims or c in self._earlier)
            )
            if (clue := next(known, None)) is None:
                self._differ(graph, "unlogged", None, entry, certain)
            elif claim := claims.get(clue):
                self._differ(graph, "extra", claim.sent[0], entry, certain, twin=claim.entry)
            else:
                self._differ(graph, "extra", None, entry, certain, twin=self._earlier[clue])

    def _claims_of(self, graph: Graph) -> Iterator[_Claim]:
        effect = self._effect
        for application in graph.applications:
            if application.first.declaration.name == effect:
                sent: list[Sent] = [a for a in application.attempts if a.outcome != "failed"]
                yield self._claim(sent, "ok" if application.confirmed else "unknown")
        for attempt in graph.attempts:
            if attempt.outcome == "failed" and attempt.declaration.name == effect:
                yield self._claim([attempt], "failed")
        retries: dict[object, list[Sent]] = defaultdict(list)
        for undo in graph.undos:
            if undo.compensator and undo.compensator.name == effect and not undo.manual:
                is_retried = undo.outcome != "failed" and (undo.key or undo.keyless)
                target = undo.attempt.application or undo.attempt
                retries[(target, undo.key) if is_retried else undo].append(undo)
        for undos in retries.values():
            yield self._claim(undos, min((u.outcome for u in undos), key=_BEST_FIRST.index))

    def _claim(self, sent: list[Sent], outcome: Outcome) -> _Claim:
        first, columns, values = sent[0], self._export.columns, None
        if columns.args and (args := (first.attempt if isinstance(first, Undo) else first).args):
            given = msgspec.json.decode(args)
            cells = [cell_at(given, name.split(".")) for name in columns.args]
            values = None if None in cells else tuple(map(comparable, cells))
        return _Claim(sent, outcome, first.key if columns.key else None, values)

    def _match(self) -> None:
        """Give each claim a row: by its receipt, else by its key, else by its args."""
        by_receipt = self._export.by_receipt
        for claim in self._claims:
            for sent in claim.sent:
                entry = by_receipt.get(sent.receipt or "")
                if entry is not None and not (claim.outcome == "failed" and entry.is_taken):
                    self._give(claim, entry)
                    break
        unmatched = [claim for claim in self._claims if claim.entry is None]
        for claim in unmatched:
            if claim.key is not None:
                self._give_next(claim, self._by_clue.get(claim.key, []))
        self._set_clock()
        near: dict[Clue, list[Entry]] = {}
        for claim in unmatched:
            if claim.entry is None and (args := claim.args) is not None:
                if args not in near:
                    near[args] = list(filter(self._clock.is_near, self._by_clue.get(args, ())))
                self._give_next(claim, near[args])

    @cached_property
    def _by_clue(self) -> dict[Clue, list[Entry]]:
        """The rows that are still free. Each list ends with the earliest that was applied."""
        free = [entry for entry in reversed(self._export.entries) if not entry.is_taken]
        rows: dict[Clue, list[Entry]] = defaultdict(list)
        for entry in sorted(free, key=attrgetter("is_applied")):
            for clue in (entry.key, entry.args):
                if clue:
                    rows[clue].append(entry)
        return rows

    def _give_next(self, claim: _Claim, rows: list[Entry]) -> None:
        while rows and rows[-1].is_taken:
            rows.pop()
        if rows and not (claim.key and rows[-1].key and claim.key != rows[-1].key):
            self._give(claim, rows.pop())

    def _give(self, claim: _Claim, entry: Entry) -> None:
        claim.entry = entry
        entry.is_taken = self._has_matches = True

    def _set_clock(self) -> None:
        claims = self._claims
        known = list(islice(((c.entry, c) for c in claims if c.entry), _SAMPLE))
        guessed = (
            (rows[0], c) for c in claims if len(rows := self._by_clue.get(c.args or "", [])) == 1
        )
        times = ((entry, c.sent[0].ts) for entry, c in known or islice(guessed, _SAMPLE))
        self._clock.set_by((entry, seconds(ts)) for entry, ts in times if ts is not None)

    def _judge(self, graph: Graph) -> None:
        lacking = []
        for claim in self._claims:
            entry = claim.entry
            if entry and (entry.is_applied or (entry.status == "cancelled" and _was_undone(claim))):
                if claim.outcome != "ok" or len(claim.sent) > 1:  # else the two simply agree
                    self._confirm(graph, claim, entry)
            elif claim.outcome != "failed" and not (entry and entry.status == "pending"):
                lacking.append(claim)
        has_receipts, covered = bool(self._export.columns.receipt), self._covered(lacking)
        unjudged = 0
        for claim in lacking:
            # A call that never got its receipt can be found only by its key or its args.
            has_receipt = has_receipts and any(sent.receipt for sent in claim.sent)
            has_clue = claim.key or claim.args or has_receipt
            if claim.entry is None and not (has_clue and claim.is_within(covered)):
                unjudged += 1
            elif claim.outcome == "ok":
                sent = next(s for s in claim.sent if s.outcome == "ok")
                # An export that has none of the calls may well be the wrong one.
                self._differ(graph, "missing", sent, claim.entry, certain=self._has_matches)
            elif graph.live is None or not graph.ask(Slice).cuts_off(claim.sent):
                for sent in claim.sent:
                    sent.outcome = "failed"
        if unjudged:
            graph.blind_spots[
                f"whether {self._export.name} has {counted(unjudged, 'call')} of {self._effect}, "
                "which lie outside its time, or have no receipt, key or args to match on"
            ] = None

    def _confirm(self, graph: Graph, claim: _Claim, entry: Entry) -> None:
        if claim.outcome == "failed":
            self._differ(graph, "applied", claim.sent[0], entry)
        receipts = chain((sent.receipt for sent in claim.sent), [entry.receipt])
        receipt = next(filter(None, receipts), None)
        for sent in claim.sent:
            if sent.outcome != "ok":
                sent.receipt = receipt
            if claim.outcome != "ok":
                sent.outcome = "ok"
                if isinstance(sent, Attempt):
                    sent.ok_at = min(sent.ok_at, sent.position)
                graph.settled_by[sent] = self._row(graph, entry)

    def _covered(self, lacking: list[_Claim]) -> Span:
        """The time that the export is known to span. One that matches nothing excuses nothing."""
        matched = [claim.sent[0] for claim in self._claims if claim.entry] if lacking else []
        if not (matched and self._export.columns.time):
            return ALL_TIME
        # It spans the calls that it matched, which mostly saves reading every row's time.
        first, last = min(matched, key=position_of).ts, max(matched, key=position_of).ts
        if first is not None and last is not None:
            span = seconds(first) - _BEYOND, seconds(last) + _BEYOND
            if all(claim.is_within(span) for claim in lacking):
                return span
        times = list(filter(None, map(self._clock.time, self._export.entries)))
        return (min(times).start - _BEYOND, max(times).end + _BEYOND) if times else ALL_TIME

    def _differ(
        self,
        graph: Graph,
        kind: DifferenceKind,
        sent: Sent | None,
        entry: Entry | None,
        certain: bool = True,
        twin: Entry | None = None,
    ) -> None:
        other, row = (self._row(graph, each) if each else None for each in (twin, entry))
        graph.differences.append(Difference(kind, self._effect, sent, row, other, certain))

    def _row(self, graph: Graph, entry: Entry) -> Row:
        if entry not in self._rows:
            moment = self._clock.time(entry)
            self._rows[entry] = row = Row(
                Row.FIRST_POSITION + len(graph.rows),
                graph.trunk,
                self._export.name,
                entry.line,
                self._effect,
                entry.receipt or None,
                entry.key or None,
                entry.status_word or None,
                moment.start if moment else None,
            )
            graph.rows.append(row)
        return self._rows[entry]


def _was_undone(claim: _Claim) -> bool:
    first = claim.sent[0]
    return isinstance(first, Attempt) and bool(first.application and first.application.undos)
