"""Carries a plan out against the simulated services and store, knowing only what it says."""

from tests.incidents import entries, plan_of
from tests.simulator.branches import Branch
from tests.simulator.services import Call

MOST_ROUNDS = 6


class Repairer:
    def __init__(self, run):
        self._world = run.world
        self._journal = run.journal
        self.overtaken = set()

    def repair(self):
        """Works until the plan has nothing left but `review`, which it returns."""
        for _ in range(MOST_ROUNDS):
            plan = entries(plan_of(self._journal))
            review = plan.pop("review", [])
            if not plan:
                return review
            if "settle" in plan:
                plan = {"settle": plan["settle"]}  # the answers change the rest
            for name, listed in plan.items():
                for entry in listed:
                    getattr(self, f"_{name}")(entry)
        raise AssertionError(f"the plan never runs out: {plan}")

    def _settle(self, entry):
        requests = self._world.services.requests
        for result in entry["log"]:
            if result["of"] in requests:
                worked = requests[result["of"]].entry is not None
            else:
                worked = self._deed(entry).times_undone > 0
            self._journal.append(result | {"outcome": "ok" if worked else "failed"})

    def _compensate(self, entry):
        if entry["verify_first"] and self._deed(entry).times_undone:
            self._journal.extend(line | {"key": None, "manual": True} for line in entry["log"])
            return
        services = self._world.services
        services.undo(services.requests[entry["log"][0]["of"]], entry["undo_key"])
        self._journal.extend(entry["log"])

    def _cannot_undo(self, entry):
        self._deed(entry).times_undone = 1  # a person sees to it
        self._journal.extend(entry["log"])

    def _flush(self, entry):
        for line in entry["log"]:
            call = Call(line["effect"], line["intent"], tuple(sorted(line["args"].items())))
            request = self._world.services.request(call, entry["send_key"])
            assert self._world.services.apply(request)
            self._journal.append(line | {"id": request.id})

    _redo = _flush

    def _resend(self, entry):
        request = self._request(entry)
        if entry["verify_first"] and request.entry and request.entry.call == request.call:
            # It overtook the call that the journal has first. The entry says to look for that.
            self.overtaken.add(entry["effect"])
            self._journal.extend(entry["log"])
        else:
            self._flush(entry)

    def _restore(self, entry):
        self._put_back(entry["resource"], entry["version"])
        self._journal.extend(entry["log"])

    def _rederive(self, entry):
        if not entry["log"]:
            return  # it goes with its ancestor
        name = entry["unit"], entry["branch"]
        old = [b for b in self._world.trunk.family if (b.unit, b.name) == name][-1]
        old.won = False
        for resource, version in entry["restored"].items():
            self._put_back(resource, version)
        # The new run sees other data, and wants nothing of what the old one did.
        old.parent.children.append(Branch(*name, old.parent, old.scope, True, won=True))
        self._journal.extend(entry["log"])

    def _put_back(self, resource, version):
        store = self._world.store
        revisions = [revision for revision in store.revisions if revision.resource == resource]
        store.restore(next(r for r in revisions if version in (None, r.version)))

    def _request(self, entry):
        return self._world.services.requests[entry["id"]]

    def _deed(self, entry):
        """What the service did, which the first attempt may never have reached."""
        first = self._request(entry)
        same = (
            r
            for r in self._world.services.requests.values()
            if (r.call, r.key) == (first.call, first.key)
        )
        return first.entry or next(request.entry for request in same if request.entry)
