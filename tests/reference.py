"""A naive model of the journal format and the rules, written from their specification alone.

It searches the whole journal for every answer, so that each clause can be read against its
sentence. It takes valid journals only, and shares no code with the auditor.
"""

import json
import posixpath
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import combinations, pairwise

NEVER = float("inf")
BY_HAND = {"class": "idempotent", "fenced": True}


def findings(journal):
    """The set of (line, rule) for a list of events."""
    history = History(journal)
    return {(line, rule.__name__.replace("_", "-")) for rule in RULES for line in rule(history)}


def same(a, b):
    return a is not None and a == b


def differ(a, b):
    return a is not None and b is not None and a != b


# Who acted


@dataclass(eq=False)
class Branch:
    unit: str | None = None
    name: str | None = None
    parent: "Branch | None" = None
    fork: "Line | None" = None
    won: float = NEVER
    beaten: float = NEVER
    rolled_back: float = NEVER

    @property
    def lineage(self):
        return [self, *self.parent.lineage] if self.parent else []

    @property
    def kept(self):
        return all(b.beaten == b.rolled_back == NEVER for b in self.lineage)

    @property
    def survivor(self):
        return self.kept and all(b.won != NEVER for b in self.lineage)

    @property
    def lost_at(self):
        return min(self.beaten, self.rolled_back)

    def speculative_at(self, n):
        return any(b.fork.speculative is not False and b.won > n for b in self.lineage)

    def lose(self, n):
        if self.won == NEVER:
            self.beaten = min(self.beaten, n)


class Line:
    """An event's fields as attributes, None where absent."""

    def __init__(self, n, event):
        self.__dict__.update(event, n=n)

    def __getattr__(self, name):
        return None

    @property
    def kept(self):
        return self.actor.kept

    @property
    def in_doubt(self):
        return self.actor.speculative_at(self.n)

    @property
    def failed(self):
        return self.outcome == "failed"

    @property
    def ok(self):
        return self.outcome == "ok"


# What happened outside


@dataclass(eq=False)
class Application:
    attempts: list = field(default_factory=list)  # with the failed ones that would have joined
    undos: list = field(default_factory=list)

    @property
    def first(self):
        return self.attempts[0]

    @property
    def receipts(self):
        return [a.receipt for a in self.attempts if a.receipt and not a.failed][:1]

    @property
    def kept(self):
        return any(a.kept and not a.failed for a in self.attempts)

    @property
    def stands(self):
        return not self.undone_by(NEVER)

    def is_undone_with(self, undo):
        landed = min((a.shown_ok for a in self.attempts if a.ok), default=self.first.n)
        return undo.ok and not undo.swallowed and (undo.n > landed or undo.how.get("fenced"))

    def undone_by(self, n):
        return [undo for undo in self.undos if undo.n < n and self.is_undone_with(undo)]


class History:
    def __init__(self, journal):
        self.trunk = Branch()
        self.branches, self.lines, self.applications = [], [], []
        self.parent_of, self.scope_of = {}, {}
        for n, event in enumerate(journal, 1):
            line = Line(n, event)
            if line.type == "write" and line.failed:
                continue
            if line.resource:
                line.resource = posixpath.normpath(line.resource) + "/" * line.resource.endswith(
                    "/"
                )
            line.actor = self.trunk if line.type == "fork" else self.actor(line)
            if hasattr(self, f"on_{line.type}"):
                getattr(self, f"on_{line.type}")(line)
            self.lines.append(line)
        self.attempts = [a for a in self.all("effect") if a.cls != "pure"]
        self.defers = [d for d in self.all("defer") if d.cls != "pure"]
        self.undos = [u for u in self.all("compensate") if u.target.cls != "pure"]
        for line in self.defers + self.attempts:
            line.goal = self.goal(line)
        for line in sorted(self.attempts + self.undos, key=lambda line: line.n):
            (self.place_attempt if line.type == "effect" else self.place_undo)(line)

    def all(self, *types, before=NEVER):
        return [line for line in self.lines if line.type in types and line.n < before]

    def declared(self, effect, n):
        found = [vars(r) for r in self.all("register", before=n) if r.effect == effect]
        return found[-1] if found else {}

    def compensator(self, declaration, n):
        return self.declared(declaration.get("compensator"), n)

    def named(self, name, unit):
        return [b for b in self.branches if b.name == name and unit in (None, b.unit)][-1]

    def actor(self, line):
        if line.branch is not None:
            return self.named(line.branch, line.unit)
        return self.parent_of.get(line.unit, self.trunk)

    def referent(self, line, *types):
        found = [other for other in self.all(*types) if other.id == line.of]
        return ([other for other in found if other.actor is line.actor] or found)[-1]

    def on_fork(self, line):
        if line.parent is not None:
            self.parent_of[line.unit] = self.named(line.parent, line.parent_unit)
        elif line.parent_unit is not None:
            self.parent_of[line.unit] = self.parent_of[line.parent_unit]
        parent = line.actor = self.parent_of.setdefault(line.unit, self.trunk)
        inherited = self.scope_of[parent.unit] if line.in_doubt else line.unit
        self.scope_of.setdefault(line.unit, line.scope or inherited)
        for name in line.branches:
            for old in self.branches:
                if (old.unit, old.name) == (line.unit, name):
                    old.lose(line.n)
            self.branches.append(Branch(line.unit, name, parent, line))

    def on_merge(self, line):
        winners = [self.named(name, line.unit) for name in line.winners]
        for branch in self.branches:
            if branch in winners and branch.beaten == branch.rolled_back == NEVER:
                branch.won = min(branch.won, line.n)
            elif branch in winners:
                line.names_a_loser = True
            elif branch.unit == line.unit:
                branch.lose(line.n)

    def on_rollback(self, line):
        line.actor.rolled_back = min(line.actor.rolled_back, line.n)

    def on_defer(self, line):
        line.declaration = declaration = self.declared(line.effect, line.n)
        line.cls = declaration.get("class")
        line.one_shot = line.cls in (None, "irreversible")
        line.keyless = is_keyless(declaration)
        line.keyed = not line.one_shot and not line.keyless
        line.once_per = declaration.get("once_per")
        if isinstance(line.args, dict):
            ignored = declaration.get("ignore_args") or ()
            line.args = {name: value for name, value in line.args.items() if name not in ignored}
        if line.args is not None:
            line.args = json.dumps(line.args, sort_keys=True)
        line.scope = self.scope(line)

    def on_effect(self, line):
        self.on_defer(line)
        line.empty_key, line.key = line.key == "", line.key or None
        settle(line, line)

    def on_compensate(self, line):
        line.target = self.referent(line, "effect")
        line.how = BY_HAND if line.manual else self.compensator(line.target.declaration, line.n)
        line.empty_key, line.key = line.key == "", line.key or None
        settle(line, line)

    def on_result(self, line):
        settle(self.referent(line, "effect", "compensate"), line)

    def scope(self, line):
        if line.once_per == "history":
            return None
        if line.once_per == "branch":
            return (line.actor.unit, line.actor.name) if line.actor.parent else None
        if line.scope or line.unit or line.branch:
            return line.scope or self.scope_of[line.unit or line.actor.unit]
        for other in reversed(self.all("effect", "defer")):
            alike = same(other.intent, line.intent) and not differ(other.args, line.args)
            if other.effect == line.effect and other.cls != "pure" and alike:
                return other.scope
        return None

    def goal(self, line):
        """The line's intent, in the full sense."""
        if line.intent is not None:
            return line.scope, line.effect, line.intent
        call = line.scope, line.effect, line.args
        earlier = [
            a
            for a in self.attempts
            if a.n < line.n
            and a.actor is line.actor
            and a.intent is None
            and a.goal[:3] == call
            and a.once_per != "history"
        ]
        if line.once_per == "history":
            return *call, 0
        for other in earlier:
            if same(other.key, line.key):
                return other.goal
        turn = max((a.goal[3] for a in earlier), default=0)
        known = [a.news[max(n for n in a.news if n < line.n)] for a in earlier if a.goal[3] == turn]
        return *call, turn + ("ok" in known)

    def joins(self, attempt):
        apps = [app for app in self.applications if app.first.effect == attempt.effect]
        if attempt.keyless:
            call = attempt.scope, attempt.args
            equal = [a for a in apps if a.first.keyless and (a.first.scope, a.first.args) == call]
            return equal[-1] if equal and not equal[-1].undone_by(attempt.n) else None
        for app in apps:
            related = same(app.first.key, attempt.key) or app.first.goal == attempt.goal
            if attempt.receipt in app.receipts and related:
                return app
        keyed = [app for app in apps if same(app.first.key, attempt.key)]
        if attempt.one_shot or not keyed:
            return None
        latest, ttl = keyed[-1], attempt.declaration.get("key_ttl")
        known = None not in (ttl, attempt.ts, latest.first.ts)
        expired = known and seconds(attempt.ts) - seconds(latest.first.ts) > ttl
        another = any(differ(attempt.receipt, receipt) for receipt in latest.receipts)
        return None if expired or another else latest

    def place_attempt(self, attempt):
        attempt.app = self.joins(attempt)
        if not attempt.app and not attempt.failed:
            attempt.app = Application()
            self.applications.append(attempt.app)
        if attempt.app:
            attempt.app.attempts.append(attempt)

    def place_undo(self, undo):
        undo.swallowed = not is_keyless(undo.how) and any(
            other.n < undo.n
            and other.ok
            and other.target.effect == undo.target.effect
            and same(other.key, undo.key)
            and not differ(other.receipt, undo.receipt)
            for other in self.undos
        )
        undo.app = undo.target.app
        if undo.app:
            undo.app.undos.append(undo)

    def kept_standing(self, goal):
        return [a for a in self.applications if a.first.goal == goal and a.kept and a.stands]

    # Resources

    def resources(self, name="/"):
        """The written resources that a name means; all of them by default."""
        written = dict.fromkeys(write.resource for write in self.all("write"))
        if name.endswith("/"):
            return [resource for resource in written if name == "/" or resource.startswith(name)]
        return [name]

    def writes(self, resource, before=NEVER):
        return [w for w in self.all("write", before=before) if w.resource == resource]

    def present(self, resource, n):
        """The resource's writes that have not vanished, just before line `n`."""
        present = []
        for line in self.all("write", "rollback", before=n):
            if line.type == "rollback":
                present = self.after_rollback(line, resource, present)
            elif line.resource == resource:
                present.append(line)
        return present

    def after_rollback(self, rollback, resource, present):
        if rollback.restored is None:
            return [w for w in present if rollback.actor not in w.actor.lineage]
        names = [name for name in rollback.restored if resource in self.resources(name)]
        if not names:
            return present
        version = rollback.restored[max(names, key=len)]
        if version is None:
            back = self.held(resource, rollback.actor.fork.n)
        else:
            back = self.latest_with(version, resource, rollback.n)
        return [*(w for w in present if w.n < back.n), back] if back else []

    def held(self, resource, n):
        return last(self.present(resource, n))

    def latest_with(self, version, resource, n):
        return last([w for w in self.writes(resource, n) if w.version == version])

    def sources(self, read):
        held = [self.held(resource, read.n) for resource in self.resources(read.resource)]
        by_version = read.version is not None and not read.resource.endswith("/")
        if by_version and (held[0] is None or held[0].version is not None):
            held = [self.latest_with(read.version, read.resource, read.n)]
        return [write for write in held if write]

    def reads(self, resource, before):
        return [r for r in self.all("read", before=before) if r.resource == resource]

    def original_version(self, resource):
        seen = self.reads(resource, before=self.writes(resource)[0].n)
        return last([read.version for read in seen if read.version is not None])

    def belongs(self, resource, n):
        kept = [w for w in self.writes(resource, n) if w.kept]
        return kept[-1].version if kept else self.original_version(resource)


def settle(line, news):
    line.outcome = news.outcome or "ok"
    line.receipt = news.receipt or line.receipt or None
    line.news = {**(line.news or {}), news.n: line.outcome}
    if line.ok and line.shown_ok is None:
        line.shown_ok = news.n


def seconds(ts):
    if not isinstance(ts, str):
        return ts
    time = datetime.fromisoformat(ts)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def last(items):
    return items[-1] if items else None


def first_of_each(pairs):
    """The first line for each subject, given (line, subject) pairs."""
    return {subject: n for n, subject in sorted(pairs, key=lambda pair: -pair[0])}.values()


def is_keyless(declaration):
    return declaration.get("keyless") and declaration["class"] != "irreversible"


def is_idempotent(declaration):
    return declaration.get("class") == "idempotent"


# effect-class


def unregistered_effect(h):
    return first_of_each((a.n, a.effect) for a in h.attempts if not a.cls and a.actor.parent)


def irreversible_effect(h):
    return [a.n for a in h.attempts if a.in_doubt and a.cls == "irreversible"]


def early_flush(h):
    return [a.n for a in h.attempts if a.in_doubt and a.cls == "deferred"]


def unsafe_reach(h):
    def unsafe(effect, n):
        declaration = h.declared(effect, n)
        if declaration.get("class") == "compensable":
            return not is_idempotent(h.compensator(declaration, n))
        return declaration.get("class") in (None, "irreversible")

    forks = [f for f in h.all("fork") if f.speculative is not False or f.in_doubt]
    return first_of_each((f.n, e) for f in forks for e in f.reach or () if unsafe(e, f.n))


def orphaned_effect(h):
    for app in h.applications:
        first = app.first
        unwanted = first.cls != "compensable" and not h.kept_standing(first.goal)
        queued = [
            d
            for d in h.defers
            if d.n < first.n and d.goal == first.goal and not differ(d.args, first.args)
        ]
        flushed = first.kept and not first.in_doubt and queued and not any(d.kept for d in queued)
        if app.stands and (unwanted or flushed):
            yield first.n


def dropped_effect(h):
    sent = [a.goal for a in h.attempts if a.ok and (a.kept or a.app.stands)]
    return [d.n for d in h.defers if d.actor.survivor and d.goal not in sent]


# key-scope


def missing_key(h):
    needy = [a for a in h.attempts if a.keyed and a.cls in ("idempotent", "compensable")]
    return [a.n for a in needy if a.in_doubt and not a.key]


def holders_of_other_keys(h, attempt):
    """Who has a live attempt of this intent under another key, if this attempt's key is new."""
    earlier = [a for a in h.attempts if a.n < attempt.n and a.goal == attempt.goal and a.key]
    if not attempt.keyed or not attempt.key or any(a.key == attempt.key for a in earlier):
        return []
    return [a.actor for a in earlier if not a.failed and not a.app.undone_by(attempt.n)]


def unstable_key(h):
    return [a.n for a in h.attempts if a.actor in holders_of_other_keys(h, a)]


def spells_out_branch(attempt):
    name = attempt.actor.name
    word = re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])")
    unit = attempt.unit or attempt.actor.unit
    parts = [p for p in (unit, attempt.scope, attempt.intent, attempt.effect) if p]
    if name.isdigit() or any(word.search(text) for text in [*parts, attempt.args or ""]):
        return False
    return word.search(attempt.key) and any(part in attempt.key for part in parts)


def branch_scoped_key(h):
    spelled = []
    for a in h.attempts:
        holders = holders_of_other_keys(h, a)
        if holders and a.actor not in holders:
            yield a.n
        if a.keyed and a.key and a.in_doubt and a.once_per != "branch" and spells_out_branch(a):
            users = {o.actor.name for o in h.attempts if (o.effect, o.key) == (a.effect, a.key)}
            if users <= {a.actor.name, None}:
                spelled.append((a.n, (a.effect, a.key)))
    yield from first_of_each(spelled)


def aged_key(h):
    for app in h.applications:
        first = app.first
        if first.keyed and first.key and first.outcome == "unknown" and first.ts is not None:
            tries = [a for a in app.attempts if not a.failed and a.ts is not None]
            old = [a for a in tries if seconds(a.ts) - seconds(first.ts) > 24 * 3600]
            old = [a for a in old if not same(a.receipt, first.receipt)]
            settled = old and any(a.ok and a.n < old[0].n for a in app.attempts)
            if old and not settled and first.declaration.get("key_ttl") is None:
                yield old[0].n


def empty_key(h):
    yield from (a.n for a in h.attempts if a.empty_key and a.keyed)
    for undo in h.undos:
        takes_keys = undo.how.get("class") not in (None, "irreversible") and not is_keyless(
            undo.how
        )
        if undo.empty_key and takes_keys and not undo.manual:
            yield undo.n


def is_rerun(h, attempt):
    """Whether the key's first unit was aborted before this attempt, and the key is still free."""
    app = attempt.app
    loser = min(reversed(app.first.actor.lineage), key=lambda b: b.lost_at, default=None)
    if loser is None or loser.lost_at > attempt.n:
        return False
    rivals = {b.name: b for b in h.branches if b.unit == loser.unit}.values()
    holders = [a for a in app.attempts if a.kept and not a.failed]
    heir = next((a for a in holders if a.actor.survivor), last(holders))
    taken = heir and heir.n < attempt.n and differ(heir.scope, attempt.scope)
    return not any(rival.kept for rival in rivals) and not taken


def key_collision(h):
    for a in h.attempts:
        if a.keyed and a.app and same(a.key, (first := a.app.first).key):
            pairs = (a.args, first.args), (a.intent, first.intent)
            elsewhere = differ(a.scope, first.scope) and not is_rerun(h, a)
            if elsewhere or any(differ(*pair) for pair in pairs):
                yield a.n


def overlap(earlier, later):
    undos = earlier.undone_by(NEVER) + later.undone_by(NEVER)
    return not earlier.undone_by(later.first.n) and not any(is_idempotent(u.how) for u in undos)


def duplicate_effect(h):
    for earlier, later in combinations(h.applications, 2):
        if earlier.first.goal == later.first.goal and overlap(earlier, later):
            yield later.first.n


def repeated_effect(h):
    firsts = {app.first.goal: app for app in reversed(h.applications) if app.first.intent is None}
    for earlier, later in combinations(sorted(firsts.values(), key=lambda app: app.first.n), 2):
        again = later.first
        equal = earlier.first.goal[:3] == again.goal[:3] and again.one_shot
        cached = earlier.receipts and earlier.receipts == later.receipts
        meant = again.declaration.get("repeatable")
        if equal and overlap(earlier, later) and not cached and not meant:
            yield again.n


def unsafe_resume(h):
    for a in h.attempts:
        standing = [app.first for app in h.applications if app.first.goal == a.goal and app.stands]
        safe = a.keyless or (a.keyed and a.key) or a.declaration.get("repeatable")
        if (a.cause or {}).get("rerun_by") and standing == [a] and not safe:
            yield a.n


# compensation


def unsafe_compensator(h):
    asked = [(u.n, u.target) for u in h.undos if not u.manual]
    asked += [(a.n, a) for a in h.attempts if a.cls == "compensable" and a.in_doubt]
    return first_of_each(
        (n, a.effect) for n, a in asked if not is_idempotent(h.compensator(a.declaration, n))
    )


def blind_compensation(h):
    risky = [u for u in h.undos if not u.failed and not u.how.get("fenced")]
    return [u.n for u in risky if not u.app or not any(a.ok for a in u.app.attempts)]


def false_failure(h):
    for sent in h.attempts + h.undos:
        known = [(n, outcome) for n, outcome in sent.news.items() if outcome != "unknown"]
        yield from (n for (_, was), (n, now) in pairwise(known) if (was, now) == ("failed", "ok"))


def double_compensation(h):
    for app in h.applications:
        for earlier, later in combinations([u for u in app.undos if not u.failed], 2):
            if later.manual and earlier.ok and not app.is_undone_with(earlier):
                continue
            repeat = is_keyless(later.how) or same(earlier.key, later.key)
            absorbed = same(earlier.receipt, later.receipt) or (is_idempotent(later.how) and repeat)
            if differ(earlier.receipt, later.receipt) or not absorbed:
                yield later.n


def cancellations(app):
    return [undo for undo in app.undos if undo.kept and undo.target.kept]


def missing_compensation(h):
    standing = [app for app in h.applications if app.first.cls == "compensable" and app.stands]
    return [app.first.n for app in standing if not app.kept or cancellations(app)]


def undone_winner(h):
    for app in h.applications:
        fence = [u for u in app.undone_by(NEVER)[:1] if u.how.get("fenced") and not u.manual]
        refused = fence and any(a.kept and a.n > fence[0].n for a in app.attempts)
        if (app.kept or refused) and all(other is app for other in h.kept_standing(app.first.goal)):
            last_asked = max(a.n for a in app.attempts if a.kept)
            if not any(u.n > last_asked and not u.failed for u in cancellations(app)):
                yield from (u.n for u in app.undos if not u.failed)


# divergence


def draft_author(h, read, write):
    """The undecided candidate of the reader's that alone, in its unit, wrote that resource."""
    sides = {b for w in h.writes(write.resource) for b in w.actor.lineage if b.parent is read.actor}
    for side in sides.intersection(write.actor.lineage):
        alone = [b for b in sides if b.unit == side.unit] == [side]
        if alone and side.fork.speculative is not False and min(side.won, side.lost_at) > read.n:
            return side
    return None


def is_judging(h, read, write):
    author = draft_author(h, read, write)
    by_name = [r for r in h.all("read") if r.actor is read.actor and not r.resource.endswith("/")]
    authors = {draft_author(h, r, source) for r in by_name for source in h.sources(r)}
    return author and len([b for b in authors if b and b.unit == author.unit]) > 1


def aborted_read(h):
    for read in h.all("read"):
        for write in h.sources(read):
            committed = all(b.won < read.n < b.rolled_back for b in write.actor.lineage)
            harmless = same(write.version, h.belongs(write.resource, read.n))
            if read.kept and not write.kept and not committed and not harmless:
                yield from [] if is_judging(h, read, write) else [read.n]


def leaked_write(h):
    for resource in h.resources():
        write = h.held(resource, NEVER)
        if write and not write.kept and not same(write.version, h.belongs(resource, NEVER)):
            yield write.n


def lost_write(h):
    for write in (w for w in h.all("write") if w.kept):
        resource = write.resource
        later = [w for w in h.writes(resource) if w.kept and w.n > write.n]
        end = later[0].n if later else NEVER
        present = h.present(resource, end)
        version = present[-1].version if present else h.original_version(resource)
        wiped = write not in present and not same(version, write.version)
        endangered = any(
            other.n < write.n and other not in h.present(resource, rollback.n + 1)
            for rollback in h.all("rollback", before=end)
            if rollback.n > write.n and rollback.restored is None
            for other in h.present(resource, rollback.n)
        )
        if (wiped or endangered) and all(differ(w.version, write.version) for w in later):
            yield write.n


def saw_past(h, read, write):
    held, source = h.held(write.resource, read.n), last(h.sources(read))
    if not held or held.n < write.n:
        return False
    return source.n < write.n if source else same(read.version, h.original_version(write.resource))


def lost_update(h):
    for resource in h.resources():
        for earlier, later in pairwise(w for w in h.writes(resource) if w.kept):
            reads = h.reads(resource, before=later.n)
            since = [r for r in reads if r.n > earlier.n]
            saw = [r for r in since if earlier in h.sources(r) or same(r.version, earlier.version)]
            blind = any(
                ours.unit == theirs.unit
                and ours is not theirs
                and min(ours.won, theirs.won) > later.n
                and not any(ours in read.actor.lineage for read in saw)
                for ours in later.actor.lineage
                for theirs in earlier.actor.lineage
            )
            base = last([read for read in reads if read.actor is later.actor])
            older = base and (base.n < earlier.n or saw_past(h, base, earlier))
            stale = older and not same(base.version, earlier.version)
            foreign = later.actor.parent and later.actor not in earlier.actor.lineage
            if not same(earlier.version, later.version) and (blind or (stale and foreign)):
                yield later.n


# lifecycle


def conflicting_decision(h):
    yield from (merge.n for merge in h.all("merge") if merge.names_a_loser)
    for b in h.branches:
        redecided = any(m.unit == b.unit and m.n > b.rolled_back for m in h.all("merge"))
        reversed_win = b.fork.speculative is not False and b.won < b.rolled_back < NEVER
        if reversed_win and b.parent.kept and not redecided:
            yield b.rolled_back


def unresolved_unit(h):
    return first_of_each((b.fork.n, b.unit) for b in h.branches if b.kept and b.won == NEVER)


RULES = [
    *(unregistered_effect, irreversible_effect, early_flush, unsafe_reach),
    *(orphaned_effect, dropped_effect),
    *(missing_key, unstable_key, branch_scoped_key, key_collision, duplicate_effect),
    *(aged_key, empty_key, repeated_effect, unsafe_resume, false_failure),
    *(unsafe_compensator, blind_compensation, double_compensation),
    *(missing_compensation, undone_winner),
    *(aborted_read, leaked_write, lost_write, lost_update),
    *(conflicting_decision, unresolved_unit),
]
