"""What the services really did: attempts grouped into applications, and the undos that hit them."""

from collections import defaultdict

from specaudit.graph.model import (
    NEVER,
    Application,
    Attempt,
    Graph,
    Scope,
    Undo,
    differ,
    name_index,
    same,
)
from specaudit.journal.events import elapsed


def group_applications(graph: Graph) -> None:
    """Replay every attempt and undo, with its last outcome, against a model of its service."""
    for application in graph.applications:  # those of an earlier closing
        application.first.intent.applications = application.first.intent.fulfilled = None
    applications = graph.applications = []
    services: dict[str, _Service] = defaultdict(_Service)
    undos = graph.undos[::-1]

    def replay_undos(before: int) -> int:
        """Returns the position of the next undo."""
        while undos and undos[-1].position < before:
            undo = undos.pop()
            services[undo.attempt.declaration.name].undo(undo)
        return undos[-1].position if undos else NEVER

    next_undo = 0
    for attempt in graph.attempts:
        if next_undo < attempt.position:
            next_undo = replay_undos(attempt.position)
        if started := services[attempt.declaration.name].attempt(attempt):
            applications.append(started)
    replay_undos(NEVER)
    for application in reversed(applications):
        if application.keeper is not None and application.undone_by is None:
            application.first.intent.fulfilled = application


class _Service:
    """What the service behind one effect remembers."""

    def __init__(self) -> None:
        self._by_key: dict[str | None, Application] = name_index()
        self._by_args: dict[tuple[Scope, bytes | None], Application] = {}
        self._by_receipt: dict[str, Application] = name_index()
        # Receipts are nearly always unique, so only a later user of one is indexed in full.
        self._by_reused_receipt: dict[tuple[str, object], Application] = {}
        self._undo_by_key: dict[str, Undo] = name_index()
        self._undo_by_reused_key: dict[tuple[str, str | None], Undo] = {}

    def attempt(self, attempt: Attempt) -> Application | None:
        """Place an attempt. Returns the application that it starts, if it starts one."""
        application = attempt.application = self._joined_by(attempt)
        if application is None:
            attempt.previous = None
            return None if attempt.outcome == "failed" else self._start(attempt)
        attempt.previous, application.last = application.last, attempt
        if attempt.outcome == "failed":
            return None
        if application.receipt is None and attempt.receipt is not None:
            self._note_receipt(application, attempt.receipt)
        keeper = application.keeper
        if not attempt.branch.lost and (keeper is None or not keeper.branch.survivor):
            application.keeper = attempt
        if attempt.outcome == "ok" and (
            not application.confirmed or attempt.ok_at < application.landed_at
        ):
            _land(application, attempt.ok_at)
        return None

    def undo(self, undo: Undo) -> None:
        undo.repeats = None if undo.key is None else self._repeated_by(undo, undo.key)
        if (application := undo.attempt.application) is not None:
            if application.undos is None:
                application.undos = []
            application.undos.append(undo)
            if application.undone_by is None and undo.undoes(application):
                application.undone_by = undo

    def _joined_by(self, attempt: Attempt) -> Application | None:
        declaration, receipt = attempt.declaration, attempt.receipt
        if declaration.keyless:
            latest = self._by_args.get((attempt.intent.scope, attempt.args))
            return latest if latest is not None and latest.undone_by is None else None
        if receipt in self._by_receipt and (cached := self._with_receipt(attempt, receipt)):
            return cached
        latest = self._by_key.get(attempt.key) if declaration.keyed else None
        if latest is None or (receipt is not None and differ(latest.receipt, receipt)):
            return None
        is_forgotten = declaration.key_ttl is not None and key_expired(latest.first, attempt)
        return None if is_forgotten else latest

    def _with_receipt(self, attempt: Attempt, receipt: str) -> Application | None:
        earliest = self._by_receipt[receipt]
        first = earliest.first
        if first.intent is attempt.intent or same(first.key, attempt.key):
            return earliest
        reused = self._by_reused_receipt
        matches = reused.get((receipt, attempt.intent)), reused.get((receipt, attempt.key))
        return min(filter(None, matches), key=_started_at, default=None)

    def _start(self, attempt: Attempt) -> Application:
        intent, is_ok = attempt.intent, attempt.outcome == "ok"
        landed_at = attempt.ok_at if is_ok else attempt.position
        keeper = None if attempt.branch.lost else attempt
        application = Application(attempt, attempt, None, is_ok, landed_at, keeper)
        attempt.application = application
        if attempt.receipt is not None:
            self._note_receipt(application, attempt.receipt)
        if intent.applications is None:
            intent.applications = [application]
        else:
            intent.applications.append(application)
        if attempt.key is not None:
            self._by_key[attempt.key] = application
        if attempt.declaration.keyless:
            self._by_args[intent.scope, attempt.args] = application
        return application

    def _note_receipt(self, application: Application, receipt: str) -> None:
        application.receipt = receipt
        other = self._by_receipt.setdefault(receipt, application)
        if other is not application:
            self._by_receipt[receipt], later = sorted((other, application), key=_started_at)
            for name in filter(None, (later.first.intent, later.first.key)):
                known = self._by_reused_receipt.get((receipt, name), later)
                self._by_reused_receipt[receipt, name] = min(known, later, key=_started_at)

    def _repeated_by(self, undo: Undo, key: str) -> Undo | None:
        """An earlier ok undo with this key, and no other receipt."""
        first, others = self._undo_by_key.get(key), self._undo_by_reused_key
        if first is None:
            if undo.outcome == "ok":
                self._undo_by_key[key] = undo
            return None
        earlier: Undo | None = first
        if differ(first.receipt, undo.receipt):
            earlier = others.get((key, undo.receipt)) or others.get((key, None))
        if undo.outcome == "ok":
            others.setdefault((key, undo.receipt), undo)
        return None if undo.keyless else earlier


def _started_at(application: Application) -> int:
    return application.first.position


def key_expired(first: Attempt, later: Attempt) -> bool:
    """Whether the service is known to have forgotten the first attempt's key by the later one."""
    ttl = later.declaration.key_ttl
    return ttl is not None and key_age(first, later) > ttl


def key_age(first: Attempt, later: Attempt) -> float:
    """The seconds from one attempt to a later one; 0 where either has no time."""
    return elapsed(first.key_time or first.ts, later.key_time or later.ts) or 0


def _land(application: Application, position: int) -> None:
    application.confirmed = True
    application.landed_at = position
    if application.undos:  # it landed after them, so only a fenced one still counts
        application.undone_by = next((u for u in application.undos if u.undoes(application)), None)
