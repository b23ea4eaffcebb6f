"""Carries requests to the services, unreliably, and journals only what the caller could see."""

from functools import partial

LONGEST_FLIGHT = 20
_FATES = {"answered": 70, "refused": 6, "reply lost": 8, "request lost": 6, "late": 10}


class Network:
    def __init__(self, world):
        self._world = world
        # Writers differ in both, and the audit must hold for each.
        self._logs_before_sending = world.chance(0.4)
        self._logs_receipts = world.chance(0.5)
        self.outcomes = {}  # by line id, as the caller knows them

    def send(self, who, request):
        call = request.call
        line = {"effect": call.effect, "intent": call.intent, "args": dict(call.args)}
        line = {**who, **line, "key": request.key, "id": request.id}
        return self._attempt("effect", line, partial(self._world.services.apply, request))

    def undo(self, who, request, key):
        line = {**who, "of": request.id, "key": key, "id": self._world.new_id("c")}
        return self._attempt("compensate", line, partial(self._world.services.undo, request, key))

    def settle(self, who, request):
        """Waits until the request can no longer land, then asks the service whether it did."""
        yield LONGEST_FLIGHT
        receipt = request.entry and request.entry.receipt
        outcome = "ok" if receipt else "failed"
        self._world.log("result", **who, of=request.id, **self._learn(request.id, outcome, receipt))
        return outcome

    def _attempt(self, kind, line, arrive):
        world = self._world
        if self._logs_before_sending:
            world.log(kind, **line, outcome="unknown")
        yield world.moment()
        outcome, receipt = self._deliver(arrive)
        yield world.moment()
        answer = self._learn(line["id"], outcome, receipt)
        if not self._logs_before_sending:
            world.log(kind, **line, **answer)
        elif outcome != "unknown":
            world.log(
                "result", unit=line["unit"], branch=line.get("branch"), of=line["id"], **answer
            )
        return outcome

    def _deliver(self, arrive):
        world = self._world
        (fate,) = world.random.choices(list(_FATES), list(_FATES.values()))
        if fate == "answered":
            receipt = arrive()
            return ("ok" if receipt else "failed"), receipt
        if fate == "reply lost":
            arrive()
        elif fate == "late":
            world.clock.start(_land_after(world.random.uniform(1, LONGEST_FLIGHT - 1), arrive))
        return ("failed" if fate == "refused" else "unknown"), None

    def _learn(self, line_id, outcome, receipt):
        self.outcomes[line_id] = outcome
        return {"outcome": outcome, "receipt": receipt if self._logs_receipts else None}


def _land_after(delay, arrive):
    yield delay
    arrive()
