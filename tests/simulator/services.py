"""The outside services, and their ledger of what they really did."""

from dataclasses import dataclass

KEY_TTL = 3600

# What the services really do, in the words of a `register` line.
CATALOGUE = {
    "search": {"class": "pure"},
    "notify": {"class": "idempotent", "key_ttl": KEY_TTL},
    "ensure_label": {"class": "idempotent", "keyless": True},
    "send_email": {"class": "deferred"},
    "wire_money": {"class": "irreversible"},
    "charge": {"class": "compensable", "compensator": "refund", "key_ttl": KEY_TTL},
    "refund": {"class": "idempotent"},
    "hold_stock": {"class": "compensable", "compensator": "release_stock"},
    "release_stock": {"class": "idempotent", "fenced": True},
    "open_sandbox": {"class": "compensable", "compensator": "close_sandbox", "once_per": "branch"},
    "close_sandbox": {"class": "idempotent", "keyless": True},
}


def compensator_of(effect):
    """The declaration of the effect's undo; empty where it has none."""
    return CATALOGUE.get(CATALOGUE[effect].get("compensator"), {})


@dataclass(frozen=True)
class Call:
    """Something to be done once. Its args say whose it is, so equal calls are the same deed."""

    effect: str
    intent: str
    args: tuple


@dataclass(eq=False)
class Entry:
    """One thing that a service did."""

    call: Call
    receipt: str
    time: float
    times_undone: int = 0


@dataclass(eq=False)
class Request:
    """One attempt at a call. `entry` is what the service answered with, once it has landed."""

    id: str
    call: Call
    key: str | None
    entry: Entry | None = None


class Services:
    def __init__(self, clock, new_id):
        self.ledger = []
        self.requests = {}  # by the `id` of their journal line
        self._clock = clock
        self._new_id = new_id
        self._remembered = {}
        self._tombstones = set()
        self._undo_receipts = {}

    def request(self, call, key):
        """A new attempt, not yet sent."""
        request = Request(self._new_id("e"), call, key)
        self.requests[request.id] = request
        return request

    def apply(self, request):
        """The request arrives. Returns its receipt, or None where a tombstone refuses it."""
        if self.is_fenced_off(request):
            return None
        identity = self._identity(request)
        entry = self._remembered.get(identity)
        ttl = CATALOGUE[request.call.effect].get("key_ttl", float("inf"))
        if entry is None or self._clock.now - entry.time > ttl:
            entry = Entry(request.call, self._new_id("r"), self._clock.now)
            self.ledger.append(entry)
            self._remembered[identity] = entry
        request.entry = entry
        return entry.receipt

    def undo(self, request, key):
        """An undo of the request arrives. It succeeds even where there is nothing to undo."""
        compensator = compensator_of(request.call.effect)
        identity = self._identity(request)
        repeat = identity if compensator.get("keyless") else key and (request.call.effect, key)
        entry = request.entry or self._remembered.get(identity)
        if compensator.get("keyless") and entry:
            entry.times_undone = 1
        if repeat and repeat in self._undo_receipts:
            return self._undo_receipts[repeat]
        if compensator.get("fenced"):
            self._tombstones.add(identity)
        if entry and not compensator.get("keyless"):
            entry.times_undone += 1
        self._undo_receipts[repeat] = self._new_id("r")
        return self._undo_receipts[repeat]

    def is_fenced_off(self, request):
        return self._identity(request) in self._tombstones

    @staticmethod
    def _identity(request):
        """What the service takes for the same request again."""
        effect = request.call.effect
        if CATALOGUE[effect].get("keyless"):
            return effect, request.call.args
        if request.key is None or CATALOGUE[effect]["class"] == "irreversible":
            return request
        return effect, request.key
