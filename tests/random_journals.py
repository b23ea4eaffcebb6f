"""Small, dense, valid journals. Names come from tiny pools, so that lines keep meeting."""

import random

_EFFECT_TYPES = {"effect": 9, "defer": 1.5, "compensate": 5, "result": 2.5, "register": 0.4}
_STATE_TYPES = {"write": 8, "read": 6, "rollback": 2}
_BRANCH_TYPES = {"fork": 2, "merge": 1.5, "rollback": 1}
_CLASSES = ("pure", "deferred", "irreversible", *("idempotent", "compensable", "compensable") * 2)
_OUTCOMES = ("ok", "ok", "unknown", "failed")
_NAMES = ("A", "B", "C", "7")


def random_journal(seed):
    return _Writer(random.Random(seed)).journal()


class _Writer:
    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        self.declarations = {}
        self.branches = {}  # (unit, name) -> the line that last forked it
        self.parents = {}  # unit -> (unit, name, forking line), or None for the trunk
        self.discarded = set()
        self.ids = {"effect": [], "compensate": []}
        self.effects = self.some_of(["pay", "mail"])
        self.intents = self.some_of(["i", "j", None])
        self.resources = self.some_of(["x", "d/y", "d/e/z"])
        # Each journal has its own habits: some never log a receipt or a version, some always do.
        self.habits = {}
        self.pace = rng.choice([1, 1, 1, 30_000])  # seconds from one line to the next

    def journal(self):
        rng = self.rng
        focus = rng.choice(
            [_EFFECT_TYPES] * 4 + [_STATE_TYPES] * 3 + [_EFFECT_TYPES | _STATE_TYPES]
        )
        length = rng.randint(3, 22)
        weights = _BRANCH_TYPES | focus
        if "effect" in focus:
            for effect in ["undo", *self.effects]:
                if rng.random() < 0.9:
                    self.add("register", self.register(effect))
        for kind in ["fork", *rng.choices(list(weights), list(weights.values()), k=length)]:
            if fields := getattr(self, kind)():
                self.add(kind, fields)
        for unit in self.parents:
            if rng.random() < 0.7:
                self.add("merge", self.merge(unit))
        return self.lines

    def add(self, kind, fields):
        line = {"type": kind, **fields, "ts": self.maybe("ts", self.pace * len(self.lines))}
        self.lines.append({name: value for name, value in line.items() if value is not None})

    def some_of(self, pool):
        return self.rng.sample(pool, self.rng.choice([1, self.rng.randint(1, len(pool))]))

    def maybe(self, habit, *choices):
        rate = self.habits.setdefault(habit, self.rng.choice([0, 0.5, 0.9, 1]))
        return self.rng.choice(choices) if self.rng.random() < rate else None

    def rarely(self, *choices, rate=0.15):
        return self.rng.choice(choices) if self.rng.random() < rate else None

    def a_branch(self):
        unit, name = self.rng.choice(list(self.branches))
        unique = sum(other == name for _, other in self.branches) == 1
        return {"unit": self.rarely(unit, rate=0.5) if unique else unit, "branch": name}

    def who(self):
        forker = {"unit": self.rng.choice(list(self.parents))}
        return self.rarely({"unit": None}, forker, rate=0.25) or self.a_branch()

    def register(self, effect=None):
        effect = effect or self.rng.choice(["undo", *self.effects])
        is_undo = effect == "undo" and self.rng.random() < 0.8
        effect_class = "idempotent" if is_undo else self.rng.choice(_CLASSES)
        has_undo = 0.9 if effect_class == "compensable" else 0.2
        self.declarations[effect] = {
            "effect": effect,
            "class": effect_class,
            "compensator": self.rarely("undo", rate=has_undo),
            "keyless": self.rarely(True, rate=0.2),
            "fenced": self.rarely(True, rate=0.3),
            "key_ttl": self.rarely(0, 2, 5, rate=0.25),
            "ignore_args": self.rarely(["nonce"], rate=0.3),
            "once_per": self.rarely("unit", "branch", "history", rate=0.3),
            "repeatable": self.rarely(True),
        }
        return self.declarations[effect]

    def fork(self):
        unit = self.rng.choice(["u1", "u2", "u3"])
        parent = self.new_parent(unit)
        self.parents[unit] = parent or self.parents.get(unit)
        names = self.rng.sample(_NAMES, self.rng.randint(1, 3))
        for name in names:
            self.branches[unit, name] = len(self.lines) + 1
        return {
            "unit": unit,
            "branches": names,
            "parent": parent and parent[1],
            "parent_unit": parent and parent[0],
            "speculative": self.rarely(False, rate=0.25),
            "scope": self.rarely("s", "u1", rate=0.1),
            "reach": self.rarely(self.effects, ["undo"]),
        }

    def new_parent(self, unit):
        """Any branch of an older unit, unless the unit has a parent that may still be kept."""
        free = unit not in self.parents or self.parents[unit] in self.discarded
        units = [*self.parents, unit]
        older = units[: units.index(unit)]
        choices = [(*branch, line) for branch, line in self.branches.items() if branch[0] in older]
        return self.rarely(*choices, rate=0.6) if free and choices else None

    def merge(self, unit=None):
        unit = unit or self.rng.choice(list(self.parents))
        names = [name for owner, name in self.branches if owner == unit]
        count = min(len(names), self.rng.choice([0, 1, 1, 1, 2, 3]))
        return {"unit": unit, "winners": self.rng.sample(names, count)}

    def rollback(self):
        (unit, name), line = self.rng.choice(list(self.branches.items()))
        self.discarded.add((unit, name, line))
        restored = {
            r: self.rng.choice([None, None, "1", "2"]) for r in self.some_of(self.resources)
        }
        folder = {self.rng.choice(["d/", "d/e/"]): None}
        listed = self.maybe("restored", restored, restored, folder, folder | restored, {})
        return {"unit": unit, "branch": name, "restored": listed}

    def call(self, intent):
        effect = self.rng.choice(self.effects)
        args = [{"n": 1}, {"n": 1}, {"n": 1}, {"n": 2}, {"n": 1, "nonce": len(self.lines)}, "to A"]
        needs_args = intent is None or self.declarations.get(effect, {}).get("keyless")
        return {
            **self.who(),
            "effect": effect,
            "intent": intent,
            "args": self.rng.choice(args) if needs_args else self.maybe("args", *args),
            "scope": self.rarely("s", "u1", rate=0.05),
        }

    def defer(self):
        return self.call(self.rng.choice(self.intents) or "i")

    def effect(self):
        call = self.call(self.rng.choice(self.intents))
        name = call.get("branch", "A")
        spelled = self.rarely(f"u1:{name}", f"pay-{name}", f"pay{name}", f"#{name}", "u1:A", "")
        key = self.maybe("key", "k1", "k1", "k2") if spelled is None else spelled
        cause = self.rarely({"rerun_by": "a resume"}, rate=0.05)
        return {**call, "key": key, "cause": cause, **self.attempt("effect")}

    def compensate(self):
        if not self.ids["effect"]:
            return None
        return {
            **self.who(),
            "of": self.rng.choice(self.ids["effect"]),
            "key": self.maybe("undo key", "c1", "c1", "c2"),
            "manual": self.rarely(True),
            **self.attempt("compensate"),
        }

    def attempt(self, kind):
        self.ids[kind].append(f"{kind[0]}{self.rng.randint(1, 6)}")
        outcome = self.maybe("outcome", *_OUTCOMES)
        return {"id": self.ids[kind][-1], "outcome": outcome, "receipt": self.receipt()}

    def receipt(self):
        return self.maybe("receipt", "r1", "r1", "r2", "r3", "")

    def result(self):
        ids = self.ids["effect"] + self.ids["compensate"]
        return ids and {
            **self.who(),
            "of": self.rng.choice(ids),
            "outcome": self.rng.choice(_OUTCOMES),
            "receipt": self.receipt(),
        }

    def write(self):
        version = self.maybe("version", "0", "1", "2", "3")
        resource = (self.rng.choice(self.resources)).replace(
            "/", self.rarely("/./", "/e/../") or "/", 1
        )
        outcome = self.rarely("failed", "unknown", rate=0.05)
        return {**self.who(), "resource": resource, "version": version, "outcome": outcome}

    def read(self):
        return self.write() | (self.rarely({"resource": "d/"}, {"resource": "d/e/"}) or {})
