"""Services that keep a ledger of what they really did, and fail when told to."""

import threading
from collections import Counter

from specaudit import EffectSpec, NotAppliedError

CLASSES = {
    "hold": "compensable",
    "lease": "compensable",  # its undo is fenced
    "sandbox": "compensable",  # once per branch
    "ensure": "compensable",  # keyless
    "notify": "idempotent",
    "email": "deferred",
    "capture": "irreversible",
    "search": "pure",
}


class Crash(BaseException):
    """The process dies here."""


class World:
    """`fault(request)` says how a call goes wrong: "refused", "lost" (on the way there),
    "unanswered" (done, but no reply comes), "late" (done only later), "crash", or None.
    """

    def __init__(self, fault=lambda request: None):
        self.fault = fault
        self.requests = []
        self.applied = []  # of (effect, args, key), in order
        self.undone = []  # indexes into `applied`, in order
        self.abuses = []  # undos that a real service would have turned into harm
        self._by_key = {}
        self._fences = set()
        self._late = []
        self._lock = threading.Lock()

    def register(self, guard, **options):
        for spec in self.specs(**options):
            guard.register_effect(spec)
        return guard

    def specs(self, wrap=lambda send: send):
        for name, effect_class in CLASSES.items():
            undo = None
            if effect_class == "compensable":
                send = wrap(self.send)
                undo = EffectSpec(f"un{name}", "idempotent", send, fenced=name == "lease")
            yield EffectSpec(
                name,
                effect_class,
                wrap(self.send),
                compensator=undo,
                keyless=name == "ensure",
                once_per="branch" if name == "sandbox" else "unit",
            )

    def send(self, request):
        fault = self.fault(request)
        with self._lock:
            self.requests.append(request)
            if fault == "refused":
                raise NotAppliedError("503")
            # Only a key protects against a request that is still on its way.
            if fault == "late" and request.effect not in ("capture", "ensure"):
                self._late.append(request)
            elif fault != "lost":
                result = self.apply(request)
        if fault == "crash":
            raise Crash
        if fault:
            raise TimeoutError("https://user:hunter2@service")
        return result

    def apply(self, request):
        effect, key = request.effect, request.key
        if effect == "search":
            return "found"
        if effect == "ensure":
            for index in self._standing():
                if self.applied[index][:2] == (effect, request.args):
                    return index
        elif effect != "capture" and key in self._by_key:
            return self._by_key[key]
        if effect not in CLASSES:
            self._undo(request)
        elif key not in self._fences:
            self.applied.append((effect, request.args, key))
        self._by_key[key] = len(self.applied) - 1
        return self._by_key[key]

    def land_late_calls(self):
        while self._late:
            self.apply(self._late.pop(0))

    def standing(self):
        return [self.applied[index][:2] for index in self._standing()]

    def counts(self):
        return Counter(effect for effect, _ in self.standing())

    def knows(self, key):
        return key in self._by_key

    def undo_by_hand(self, key):
        self.undone += [index for index in self._standing() if self.applied[index][2] == key]

    def _standing(self):
        return [index for index in range(len(self.applied)) if index not in self.undone]

    def _undo(self, request):
        if request.effect == "unlease":
            self._fences.add(request.undoes.key)
            self.undo_by_hand(request.undoes.key)
        elif request.undoes.result in self._standing():
            self.undone.append(request.undoes.result)
        else:
            self.abuses.append(request)


class Gate:
    """Holds a service's first call until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, request):
        self.reached.set()
        assert self.opened.wait(10)


def failing(*faults, effect=None):
    """These faults in turn, for one effect or for any, and then none."""
    pending = list(faults)
    return lambda request: pending.pop(0) if pending and effect in (None, request.effect) else None


def crash(guard):
    """Drop a guard as the death of its process would, with no cleaning up."""
    guard._worker.close()
