"""Joins an export with the calls of one effect: it settles outcomes, and finds differences."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from specaudit.graph.model import Attempt, Difference, DifferenceKind, Graph, Row, Undo, position_of
from specaudit.graph.slices import Slice, time_span
from specaudit.journal.events import Outcome, seconds
from specaudit.ledger.export import Entry, Export, comparable
from specaudit.ledger.times import DAY, Clock
from specaudit.redact import as_text
from specaudit.text import counted

_SLACK = 300  # seconds by which a row may lie outside the journal's time, and still match by args
_BEYOND = 3600  # seconds past an export's last row, from which it may simply have ended
_SAMPLE = 50  # matched rows that set the export's clock
_ORDER: dict[Outcome, int] = {"ok": 0, "unknown": 1, "failed": 2}

Sent = Attempt | Undo
Clue = str | tuple[str, ...]  # a key, or the values of args


class _Claim(msgspec.Struct, eq=False, gc=False):
    """Attempts that the journal takes for one application, or for none. One row should say so."""

    sent: list[Sent]
    outcome: Outcome
    key: str | None = None
    args: tuple[str, ...] | None = None
    entry: Entry | None = None


class Ledger:
    """One effect's export. It is joined with each history in turn, and then concluded."""

    def __init__(self, effect: str, export: Export) -> None:
        self._effect = effect
        self._export = export
        self._by_receipt: dict[str, Entry] = {}
        self._entries = list(self._distinct(export.entries))
        self._by_clue: dict[Clue, list[Entry]] = defaultdict(list)
        for entry in self._entries:
            if entry.key:
                self._by_clue[entry.key].append(entry)
            if entry.args:
                self._by_clue[entry.args].append(entry)
        self._taken: set[Entry] = set()
        self._calls = 0
        self._spans: list[tuple[float, float]] = []
        self._is_timeless = not export.columns.time
        self._clock: Clock | None = None
        self._claims: list[_Claim] = []  # of the latest history
        self._twins: dict[Clue, Entry | None] = {}  # what earlier histories logged
        self._rows: dict[Entry, Row] = {}
        self._free: dict[Clue, deque[Entry]] = {}

    def join(self, graph: Graph) -> None:
        """Correct the outcomes of a closed graph's calls, and add to its `differences`."""
        self._twins.update((c, claim.entry) for claim in self._claims for c in _clues(claim))
        self._rows, self._free = {}, {}
        self._note_span(graph)
        claims = self._claims = sorted(self._claims_of(graph), key=lambda c: _ORDER[c.outcome])
        for claim in claims:
            self._match_by_receipt(claim)
        for claim in claims:
            if claim.entry is None and claim.key is not None:
                self._take(claim, claim.key)
        self._set_clock(claims)
        for claim in claims:
            if claim.entry is None and claim.args is not None:
                self._take(claim, claim.args)
        self._judge(graph, claims)
        self._calls += len(claims)

    def conclude(self, graph: Graph) -> None:
        """Add the rows that no history accounts for to the last one's `differences`."""
        is_unmatched = self._calls and self._entries and not self._taken
        if is_unmatched and all(self._is_inside(e, -DAY) is None for e in self._entries):
            self._export.refuse(None, "no row lies near the journal's time; export that period")
        left = [e for e in self._entries if e not in self._taken and self._is_applied(e)]
        claims = {c: claim for claim in self._claims[::-1] for c in _clues(claim)} if left else {}
        for entry in left:
            if (certain := self._is_inside(entry, graph.live or 0)) is None:
                continue
            clue = next(
                (c for c in (entry.key, entry.args) if c in claims or c in self._twins), None
            )
            if clue is None:
                self._differ(graph, "unlogged", None, entry, certain=certain)
                continue
            claim = claims.get(clue)
            twin = claim.entry if claim else self._twins[clue]
            sent = claim.sent[0] if claim else None
            self._differ(graph, "extra", sent, entry, certain=certain, twin=twin)

    def _distinct(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """One row for each receipt. A mail has a row for each event: sent, delivered, opened."""
        for entry in entries:
            first = self._by_receipt.setdefault(entry.receipt, entry) if entry.receipt else entry
            if first is entry:
                yield entry
            elif self._is_applied(entry) or self._export.status(first) == "pending":
                first.status = entry.status

    def _note_span(self, graph: Graph) -> None:
        span = None if self._is_timeless else time_span(graph)
        if span is None:
            self._is_timeless = True
        else:
            self._spans.append(span)
            self._clock = self._clock or Clock(self._export, span)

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
            yield self._claim(undos, min((u.outcome for u in undos), key=_ORDER.__getitem__))

    def _claim(self, sent: list[Sent], outcome: Outcome) -> _Claim:
        first, export = sent[0], self._export
        key = first.key if export.columns.key else None
        args = (first.attempt if isinstance(first, Undo) else first).args
        return _Claim(
            sent, outcome, key, _values(args, export.arg_names) if export.arg_names else None
        )

    def _match_by_receipt(self, claim: _Claim) -> None:
        for sent in claim.sent:
            entry = self._by_receipt.get(sent.receipt or "")
            if entry is not None and not (claim.outcome == "failed" and entry in self._taken):
                claim.entry = entry
                self._taken.add(entry)
                return

    def _take(self, claim: _Claim, clue: Clue) -> None:
        """Give it the next free row with its key or args, at best one that was applied."""
        rows = self._by_clue.get(clue)
        if rows is None:
            return
        if clue not in self._free:
            near = rows if isinstance(clue, str) else filter(self._is_near, rows)
            self._free[clue] = deque(sorted(near, key=self._is_applied, reverse=True))
        free = self._free[clue]
        while free and free[0] in self._taken:
            free.popleft()
        if free and not (claim.key and free[0].key and claim.key != free[0].key):
            claim.entry = free.popleft()
            self._taken.add(claim.entry)

    def _set_clock(self, claims: list[_Claim]) -> None:
        if self._clock is None:
            return
        known = list(islice(((c.entry, c) for c in claims if c.entry), _SAMPLE))
        guessed = (
            (rows[0], c) for c in claims if len(rows := self._by_clue.get(c.args or "", [])) == 1
        )
        times = ((entry, c.sent[0].ts) for entry, c in known or islice(guessed, _SAMPLE))
        self._clock.set_by((entry, seconds(ts)) for entry, ts in times if ts is not None)

    def _judge(self, graph: Graph, claims: list[_Claim]) -> None:
        lacking = []
        for claim in claims:
            status = None if claim.entry is None else self._export.status(claim.entry)
            if status == "applied" or (status == "cancelled" and _was_undone(claim)):
                self._confirm(graph, claim)
            elif status != "pending" and claim.outcome != "failed":
                lacking.append(claim)
        has_receipts, covered = bool(self._export.columns.receipt), self._covered(claims, lacking)
        unjudged = 0
        for claim in lacking:
            # A call that never got its receipt can be found only by its key or its args.
            has_clue = (
                claim.key or claim.args or (has_receipts and any(s.receipt for s in claim.sent))
            )
            if claim.entry is None and not (has_clue and _is_within(claim, covered)):
                unjudged += 1
            elif claim.outcome == "ok":
                sent = next(s for s in claim.sent if s.outcome == "ok")
                # An export that has none of the calls may well be the wrong one.
                self._differ(graph, "missing", sent, claim.entry, certain=bool(self._taken))
            elif graph.live is None or not graph.ask(Slice).cuts_off(claim.sent):
                for sent in claim.sent:
                    sent.outcome = "failed"
        if unjudged:
            graph.blind_spots[
                f"whether {self._export.name} has {counted(unjudged, 'call')} of {self._effect}, "
                "which lie outside its time, or have no receipt, key or args to match on"
            ] = None

    def _confirm(self, graph: Graph, claim: _Claim) -> None:
        assert claim.entry is not None
        if claim.outcome == "failed":
            self._differ(graph, "applied", claim.sent[0], claim.entry)
        for sent in claim.sent:
            if sent.outcome != "ok":
                sent.receipt = next(
                    (s.receipt for s in claim.sent if s.receipt), claim.entry.receipt or None
                )
            if claim.outcome != "ok":
                sent.outcome = "ok"
                if isinstance(sent, Attempt):
                    sent.ok_at = min(sent.ok_at, sent.position)
                graph.settled_by[sent] = self._row(graph, claim.entry)

    def _covered(self, claims: list[_Claim], lacking: list[_Claim]) -> tuple[float, float] | None:
        """The time that the export is known to span. One that matches nothing excuses nothing."""
        matched = [claim.sent[0] for claim in claims if claim.entry]
        if self._clock is None or not lacking or not matched:
            return None
        # It spans the calls that it matched, which mostly saves reading every row's time.
        first, last = min(matched, key=position_of).ts, max(matched, key=position_of).ts
        if first is not None and last is not None:
            span = seconds(first) - _BEYOND, seconds(last) + _BEYOND
            if all(_is_within(claim, span) for claim in lacking):
                return span
        times = list(filter(None, map(self._clock.time, self._entries)))
        if not times:
            return None
        return min(times).start - _BEYOND, max(times).start + max(times).length + _BEYOND

    def _is_applied(self, entry: Entry) -> bool:
        return self._export.status(entry) == "applied"

    def _is_near(self, entry: Entry) -> bool:
        moment = None if self._clock is None or self._is_timeless else self._clock.time(entry)
        if moment is None:
            return True
        start, end = self._spans[-1]
        return start - _SLACK <= moment.start + moment.length and moment.start <= end + _SLACK

    def _is_inside(self, entry: Entry, margin: float) -> bool | None:
        """True if the row is in some history's time, False if it may be, and None if it is not."""
        moment = None if self._clock is None or self._is_timeless else self._clock.time(entry)
        if moment is None:
            return True
        low, high = moment.start, moment.start + moment.length
        spans = [(start + margin, end - margin) for start, end in self._spans]
        if any(start - 1 <= low and high <= end + 1 for start, end in spans):
            return True
        return False if any(low <= end and start < high for start, end in spans) else None

    def _differ(
        self,
        graph: Graph,
        kind: DifferenceKind,
        sent: Sent | None,
        entry: Entry | None,
        *,
        certain: bool = True,
        twin: Entry | None = None,
    ) -> None:
        other, row = (self._row(graph, each) if each else None for each in (twin, entry))
        graph.differences.append(Difference(kind, self._effect, sent, row, other, certain))

    def _row(self, graph: Graph, entry: Entry) -> Row:
        if entry not in self._rows:
            moment = self._clock and self._clock.time(entry)
            self._rows[entry] = row = Row(
                Row.FIRST_POSITION + len(graph.rows),
                graph.trunk,
                self._export.name,
                entry.line,
                self._effect,
                entry.receipt or None,
                entry.key or None,
                entry.status or None,
                moment.start if moment else None,
            )
            graph.rows.append(row)
        return self._rows[entry]


def _clues(claim: _Claim) -> list[Clue]:
    return [clue for clue in (claim.key, claim.args) if clue]


def _values(args: bytes | None, names: list[str]) -> tuple[str, ...] | None:
    """The values of these args, unless the call lacks one. A dot goes into a nested object."""
    given, values = None if args is None else msgspec.json.decode(args), []
    for name in names:
        value: Any = given
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is None:
            return None
        values.append(comparable(as_text(value)))
    return tuple(values)


def _was_undone(claim: _Claim) -> bool:
    first = claim.sent[0]
    return isinstance(first, Attempt) and bool(first.application and first.application.undos)


def _is_within(claim: _Claim, span: tuple[float, float] | None) -> bool:
    return span is None or (ts := claim.sent[0].ts) is None or span[0] <= seconds(ts) <= span[1]
