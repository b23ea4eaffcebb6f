"""How the orchestrator keys, sends, queues and undoes calls."""

from tests.simulator.bugs import Bug
from tests.simulator.network import Network
from tests.simulator.services import CATALOGUE, KEY_TTL, compensator_of

_SENT_EARLY_BY = {"deferred": Bug.EARLY_FLUSH, "irreversible": Bug.SPECULATIVE_IRREVERSIBLE}


class Effects:
    def __init__(self, world):
        self._world = world
        self._bugs = world.bugs
        self._network = Network(world)

    def ask(self, branch, call):
        """The branch wants the call made: now if that is safe, else after the merge."""
        branch.wanted.append(call)
        bug = _SENT_EARLY_BY.get(CATALOGUE[call.effect]["class"])
        if bug and bug not in self._bugs:
            branch.queue.append(call)
            fields = {"effect": call.effect, "intent": call.intent, "args": dict(call.args)}
            self._world.log("defer", **branch.who, **fields)
        else:
            yield from self._send(branch, branch.who, call, may_give_up=True)

    def complete(self, unit, branches):
        """After the scope's merge: makes what survivors wanted, and undoes what only losers did."""
        survivors = [branch for branch in branches if branch.survives]
        for branch in survivors:
            confirmed = {r.call for r in branch.sent if self._outcome(r) == "ok"}
            for call in dict.fromkeys(r.call for r in branch.sent if r.call not in confirmed):
                yield from self._send(branch, branch.who, call)
        if Bug.DROP_QUEUE not in self._bugs:
            queues = branches if Bug.FLUSH_LOSERS in self._bugs else survivors
            for call, branch in {call: b for b in queues for call in b.queue}.items():
                yield from self._send(branch, {"unit": unit}, call)
        yield from self.undo(unit, [b for b in branches if not b.survives], survivors)

    def undo(self, unit, losers, survivors):
        if Bug.SKIP_UNDO in self._bugs:
            return
        shared = {call for branch in survivors for call in branch.wanted}
        owed = {}
        for request in (request for branch in losers for request in branch.sent):
            spared = request.call in shared and Bug.UNDO_SHARED not in self._bugs
            if compensator_of(request.call.effect) and not spared:
                owed.setdefault(request.call, []).append(request)
        for requests in owed.values():
            if target := (yield from self._find_target({"unit": unit}, requests)):
                yield from self._undo(unit, target)

    def _send(self, branch, who, call, may_give_up=False):
        world = self._world
        irreversible = CATALOGUE[call.effect]["class"] == "irreversible"
        key = self._key(branch, call)
        while True:
            request = world.services.request(call, key)
            branch.sent.append(request)
            outcome = yield from self._network.send(who, request)
            if outcome == "unknown" and irreversible and Bug.RESEND_IRREVERSIBLE not in self._bugs:
                outcome = yield from self._network.settle(who, request)
            if outcome == "ok" or (may_give_up and world.chance(0.4)):
                return
            if world.services.is_fenced_off(request):
                return  # no retry can get past a tombstone
            if Bug.FRESH_KEY_ON_RETRY in self._bugs:
                key = key and world.new_id("k")
            yield KEY_TTL * 2 if Bug.RETRY_AFTER_TTL in self._bugs else world.moment()

    def _key(self, branch, call):
        declared = CATALOGUE[call.effect]
        if Bug.NO_KEYS in self._bugs or declared.get("keyless"):
            return None
        if Bug.BRANCH_KEYS in self._bugs or declared.get("once_per") == "branch":
            return f"{branch.unit}:{branch.name}:{call.intent}"
        if Bug.INNER_UNIT_KEYS in self._bugs:
            return f"{branch.unit}:{call.intent}"
        if Bug.KEYS_WITHOUT_UNIT in self._bugs:
            return f"{self._world.tag}:{call.intent}"
        return f"{branch.scope}:{call.intent}"

    def _find_target(self, who, requests):
        """The attempt to aim the undo at, if any of them landed or may yet."""
        fenced = compensator_of(requests[0].call.effect).get("fenced")
        for request in requests:
            if self._outcome(request) == "ok":
                return request
        for request in requests:
            if self._outcome(request) != "unknown":
                continue
            if fenced or Bug.UNDO_IN_FLIGHT in self._bugs:
                return request
            if (yield from self._network.settle(who, request)) == "ok":
                return request
        return None

    def _undo(self, unit, request):
        key = f"undo:{request.key or request.id}"
        if Bug.ONE_UNDO_KEY in self._bugs:
            key = f"undo:{unit}"
        if Bug.UNDO_WITHOUT_KEY in self._bugs or compensator_of(request.call.effect).get("keyless"):
            key = None
        while (yield from self._network.undo({"unit": unit}, request, key)) != "ok":
            if Bug.GIVE_UP_UNDO in self._bugs:
                return

    def _outcome(self, request):
        return self._network.outcomes[request.id]
