"""Finds the harm in a faulted run, with the clean runs as the statement of what was meant."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from specaudit.adapters.record.files import FileUse
from specaudit.provoke import words
from specaudit.provoke.applications import Application, applications, is_undo
from specaudit.provoke.calls import Call, Run

_MOST_PAIRED = 200  # of one line's calls, for the search for the most alike pair


class Harm(NamedTuple):
    """Something that a run left wrong. `rule` is the rule that proves it."""

    rule: str
    subject: Application | FileUse[str]  # what was done again, left standing or undone; or a read
    other: Application | None = None  # the call, or the undo, that makes it wrong
    is_exact: bool = True  # else it rests on a likeness, and needs more runs to confirm it

    @property
    def cause(self) -> tuple[str, str, str | None]:
        """The same for every fault that reaches one mistake."""
        if isinstance(self.subject, FileUse):
            return self.rule, "", self.subject.fact.at
        return self.rule, self.subject.call.effect, self.subject.call.at


class Comparer:
    """What the clean runs did, and what any run has been seen to undo."""

    def __init__(self, clean: list[Run], faulted: Iterable[Run] = ()) -> None:
        self._clean = [applications(run) for run in clean]
        self._made = dict(zip(clean, self._clean, strict=True))
        self._effects = {call.effect for run in clean for call in run.effects}
        self._by_content = self._most(_content)
        self._by_stack = self._most(_stack)
        self._volatile = _volatile_fields(clean)
        self._foreign_reads = {use.fact.at for run in clean for use in _foreign_reads(run)}
        self._most_undos = Counter[str]()
        self._cleaned_up: set[Hashable] = set()
        for run, made in zip(clean, self._clean, strict=True):
            for each in made:
                effect = each.call.effect
                self._most_undos[effect] = max(self._most_undos[effect], len(each.undos))
                if each.undos and _in_one_step(run, each.call, each.undos[0].call):
                    self._cleaned_up.add(_site(each))
        self._by_site = self._most(_site)
        self._undoable = {
            each.call.effect for run in faulted for each in self.applications(run) if _undone(each)
        }

    def applications(self, run: Run) -> list[Application]:
        if run not in self._made:
            self._made[run] = applications(run, self._effects if run.scenario else None)
        return self._made[run]

    def harms(self, run: Run, made: list[Application]) -> list[Harm]:
        """The harms of a run whose applications are `made`, the surest first."""
        standing = [a for a in made if a.stands and not a.call.entry.repeatable]
        found: list[Harm] = []
        blamed: set[object] = set()
        searches = (self._equal_repeats, self._repeats_of_a_line, self._stand_ins, self._losers)
        for search in (*searches, self._leaks):
            for harm in search(run, standing):
                is_new = blamed.isdisjoint(filter(None, (harm.subject, harm.other)))
                if is_new and not _is_ticking(run, harm):
                    found.append(harm)
                    blamed |= {harm.subject, harm.other}
        found += [harm for harm in self._half_undone(run, made) if harm.subject not in blamed]
        found += [*self._bad_undos(run, made), *self._collisions(run, made)]
        found += self._aborted_reads(run)
        return found

    def _most(self, key: Callable[[Application], Hashable]) -> Counter[Hashable]:
        most = Counter[Hashable]()
        for made in self._clean:
            most |= Counter(key(each) for each in made if each.stands)
        return most

    # Duplicates

    def _equal_repeats(self, run: Run, standing: list[Application]) -> Iterator[Harm]:
        """The same call stands more often than in any clean run."""
        for content, equal in _grouped(standing, _content).items():
            first, meant = equal[0], self._by_content[content]
            if len(equal) <= max(meant, 1):
                continue
            is_usual = meant or self._by_site[_site(first)]
            if is_usual or self._is_fallback(run, first):
                is_surplus = self._is_more(standing, {first.call.effect})
            else:
                # A failure path may raise its alert once for each failure.
                equal = [each for each in equal if each.call.path == first.call.path]
                struck = [call for call in run.calls if call.struck_by is not None]
                if len(equal) <= sum(call.content != first.call.content for call in struck):
                    continue
                is_surplus = False
            if is_surplus or any(each.is_unheard for each in equal[:-1]):
                yield Harm("duplicate-effect", *self._twins(equal))

    def _twins(self, equal: list[Application]) -> tuple[Application, Application]:
        """Of equal calls, some of which were meant, the likeliest first and repeat."""
        sites = Counter(map(_site, equal))
        return min(
            combinations(equal[:_MOST_PAIRED], 2),
            key=lambda pair: (
                not pair[0].is_unheard,
                sites[_site(pair[1])] <= self._by_site[_site(pair[1])],
                _site(pair[0]) != _site(pair[1]),
            ),
        )

    def _repeats_of_a_line(self, run: Run, standing: list[Application]) -> Iterator[Harm]:
        """One place in the program acted more often than in any clean run, in other words."""
        for stack, group in _grouped(standing, _stack).items():
            effects = {each.call.effect for each in group}
            if not 0 < self._by_stack[stack] < len(group) or not self._is_more(standing, effects):
                continue
            new = self._new(standing)
            pairs = [
                (first, again)
                for first, again in combinations(group[:_MOST_PAIRED], 2)
                if again in new and self._is_repeat(run, first, again)
            ]
            if pairs:
                yield self._likely_duplicate(*min(pairs, key=self._distance))

    def _stand_ins(self, run: Run, standing: list[Application]) -> Iterator[Harm]:
        """A call that the program never heard back from was made again, from elsewhere."""
        sites = Counter(map(_site, standing))
        extra = [each for each in standing if sites[_site(each)] > self._by_site[_site(each)]]
        for first, again in product([each for each in standing if each.is_unheard], extra):
            effects = {first.call.effect, again.call.effect}
            is_next_step = len(effects) > 1 and self._by_site[_site(again)]
            if is_next_step or again.call.position <= first.call.position:
                continue
            if self._stands_in(run, first.call, again.call) and self._is_more(standing, effects):
                yield self._likely_duplicate(first, again)

    def _likely_duplicate(self, first: Application, again: Application) -> Harm:
        is_alike = first.is_unheard and not self._differences(first.call, again.call)
        is_exact = is_alike and first.call.effect == again.call.effect
        return Harm("duplicate-effect", first, again, is_exact)

    def _distance(self, pair: tuple[Application, Application]) -> tuple[int, bool]:
        first, again = pair
        return len(self._differences(first.call, again.call)), not first.is_unheard

    def _is_repeat(self, run: Run, first: Application, again: Application) -> bool:
        """Whether two calls from one place in the program mean the same act."""
        if again.builds_on is first:
            return True
        one, other = first.call, again.call
        differences = self._differences(one, other)
        if one.effect != other.effect:
            is_race = run.scenario[0].kind == "slow" and one.actor != other.actor
            is_rival = is_race and not _is_notice(one, other)
            return is_rival or (first.is_unheard and self._stands_in(run, one, other))
        if any(other.fields[name][:1] == "~" for name in differences):
            return _is_reworded(run, one, other, differences)
        if first.is_unheard:
            return True
        # A message that says which attempt it is about is meant once for each.
        is_numbered = any(words.says(name, words.COUNTING) for name in other.fields)
        return not differences and not (is_numbered and words.says(other.target, words.MESSAGING))

    def _stands_in(self, run: Run, one: Call, other: Call) -> bool:
        """Whether the other call does the work of the one, and does not just mention it."""
        if _is_notice(one, other):
            return False
        differences = self._differences(one, other)
        if one.effect == other.effect:
            return not differences or _is_reworded(run, one, other, differences)
        ours, theirs = _values(one), _values(other)
        shared = len(ours & theirs)
        are_payments = all(words.says(each.target, words.PAYING) for each in (one, other))
        if are_payments or words.verb(one.target) == words.verb(other.target):
            return shared > 0 and not _readdressed(differences)
        is_alike = shared > 0 and (theirs <= ours or 3 * shared >= 2 * len(ours))
        return is_alike and not run.gave_up

    def _is_fallback(self, run: Run, application: Application) -> bool:
        struck = [call for call in run.effects if call.struck_by is not None]
        return any(self._stands_in(run, call, application.call) for call in struck)

    def _differences(self, one: Call, other: Call) -> list[str]:
        """The fields of both that differ, and that do not differ from run to run anyway."""
        return [
            name
            for name, value in one.fields.items()
            if other.fields.get(name, value) != value
            and value[:1] != "@"
            and (one.effect, name) not in self._volatile
            and not words.says(name, words.COUNTING)
        ]

    def _new(self, standing: list[Application]) -> set[Application]:
        """Those that stand more often than in any clean run."""
        counts = Counter(map(_content, standing))
        return {a for a in standing if counts[_content(a)] > self._by_content[_content(a)]}

    def _is_more(self, standing: list[Application], effects: set[str]) -> bool:
        """Whether these effects, taken together, stand more often than in any clean run."""
        counts = [
            sum(each.stands and each.call.effect in effects for each in made)
            for made in (standing, *self._clean)
        ]
        return counts[0] > max(counts[1:])

    # Orphans

    def _losers(self, run: Run, standing: list[Application]) -> Iterator[Harm]:
        """A slow task was cancelled with its work in place, and a rival's was done as well."""
        for loser in {call.actor for call in run.calls if call.is_cancelled and not run.gave_up}:
            left = [each for each in standing if each.call.actor == loser]
            rivals = [each for each in standing if _are_siblings(each.call.actor, loser)]
            for won in rivals if left else ():
                if not self._by_site[_site(won)] and not _is_notice(left[0].call, won.call):
                    yield Harm("orphaned-effect", left[0], won, is_exact=False)

    def _leaks(self, run: Run, standing: list[Application]) -> Iterator[Harm]:
        """Clean runs undo it, and this one does not."""
        if run.exit.is_cut_short or _is_undo_excused(run):
            return
        for site, left in _grouped(standing, _site).items():
            # A program that stops when it hears nothing back has no id to undo it by.
            known = [each for each in left if not (run.gave_up and each.is_unheard)]
            if site in self._cleaned_up and len(known) > self._by_site[site]:
                yield Harm("missing-compensation", known[0])

    def _half_undone(self, run: Run, made: list[Application]) -> Iterator[Harm]:
        """The run rolled some work back, and left a payment or a part that other runs undo."""
        struck = next((call for call in run.calls if call.struck_by is not None), None)
        undone = [a for a in made if _undone(a) and _site(a) not in self._cleaned_up]
        if struck is None or not undone or run.exit.is_cut_short or _is_undo_excused(run):
            return
        end = max(each.undos[-1].call.position for each in undone)
        later = [each.call for each in made if each.call.position > end]
        if any(self._by_stack[call.stack] for call in later):
            return  # it went on with its work
        # What came before the last success of the failed step belongs to an earlier piece of work.
        done = [c for c in run.calls if c.content != struck.content and c.target == struck.target]
        start = max((c.position for c in done if c.position < struck.position), default=-1)
        # With no answer through a whole outage, a program cannot know what there is to undo.
        is_outage = sum(injection.times for injection in run.scenario) > 1
        actors, surplus = {a.call.actor for a in undone}, set(map(_content, undone))
        for each in made:
            call = each.call
            is_part = start < call.position < end and call.actor in actors
            is_excused = (each.is_unheard and is_outage) or _content(each) in surplus
            needs_undo = call.effect in self._undoable or _is_forgotten_payment(run, each)
            if is_part and each.stands and needs_undo and not is_excused:
                yield Harm("missing-compensation", each, undone[-1].undos[-1], is_exact=False)

    # Keys, undos and reads

    def _collisions(self, run: Run, made: list[Application]) -> Iterator[Harm]:
        """A call that was answered has its key used again for another, which is then dropped."""
        for each in made:
            first = each.call
            for later in each.attempts[1:] if first.key and not each.undos else ():
                names = [n for n in self._differences(first, later) if later.fields[n][:1] != "~"]
                is_other = names and not _is_reworded(run, first, later, names)
                if is_other and later.key == first.key and not first.is_unheard:
                    yield Harm("key-collision", each, Application([later]), is_exact=False)

    def _bad_undos(self, run: Run, made: list[Application]) -> Iterator[Harm]:
        for each in filter(_undone, made):
            undos = [undo for undo in each.undos if not undo.is_guess]
            again = [undo for undo in undos[1:] if undo.call.effect == undos[0].call.effect]
            if len(again) >= max(self._most_undos[each.call.effect], 1):
                second = again[0].call
                if second.receipt or words.says(second.target, words.REPAYING):
                    yield Harm("double-compensation", each, again[0])
            last = each.attempts[-1]
            is_relied_on = last.position > undos[-1].call.position and not run.gave_up
            if is_relied_on and last.receipt and last.key and last.key == each.call.key:
                yield Harm("undone-winner", each, undos[-1], is_exact=False)

    def _aborted_reads(self, run: Run) -> Iterator[Harm]:
        """A line that reads no other task's work in clean runs read some that was then removed."""
        for use in _foreign_reads(run) if not run.gave_up else ():
            if use.source and use.source.undone and use.fact.at not in self._foreign_reads:
                yield Harm("aborted-read", use, is_exact=False)


def _content(application: Application) -> Hashable:
    return application.call.effect, application.call.content


def _stack(application: Application) -> Hashable:
    return application.call.stack


def _site(application: Application) -> Hashable:
    return application.call.effect, application.call.stack


def _grouped(
    made: list[Application], key: Callable[[Application], Hashable]
) -> dict[Hashable, list[Application]]:
    groups = defaultdict(list)
    for each in made:
        groups[key(each)].append(each)
    return groups


def _undone(application: Application) -> bool:
    return any(not undo.is_guess for undo in application.undos)


def _values(call: Call) -> set[str]:
    return {value for value in call.fields.values() if value[:1] != "@"}


def _volatile_fields(clean: list[Run]) -> set[tuple[str, str]]:
    """The fields, such as a nonce, that have no value in common between two clean runs."""
    values: list[dict[tuple[str, str], set[str]]] = [defaultdict(set) for _ in clean[:2]]
    for run, seen in zip(clean, values, strict=False):
        for call in run.effects:
            for name, value in call.fields.items():
                seen[call.effect, name].add(value)
    return {name for name, seen in values[0].items() if seen.isdisjoint(values[-1][name])}


def _is_notice(failed: Call, call: Call) -> bool:
    """Whether a call tells somebody about another that failed."""
    if any(words.says(name, words.FAILING) for name in call.fields if name not in failed.fields):
        return True
    if call.effect == failed.effect:
        return False
    new_words = set(words.words(call.target)) - set(words.words(failed.target))
    is_message, was_message = (words.says(c.target, words.MESSAGING) for c in (call, failed))
    return (
        not new_words.isdisjoint(words.ALERTING)
        or (is_message and not was_message)
        or (_has_prose(call) and not _has_prose(failed))
    )


def _has_prose(call: Call) -> bool:
    return any(value[:1] == "~" for value in call.fields.values())


def _is_reworded(run: Run, one: Call, other: Call, differences: list[str]) -> bool:
    """Only a model says the same in other words. A program's other words are another message."""
    asked = (
        c for c in run.calls if c.role == "model" and one.position < c.position < other.position
    )
    return (other.tool is not None or any(asked)) and not _readdressed(differences)


def _readdressed(differences: list[str]) -> bool:
    return any(words.says(name, words.ADDRESSING) for name in differences)


def _is_ticking(run: Run, harm: Harm) -> bool:
    """A task that acts on a timer acts more often in a run that a slow reply made longer."""
    if isinstance(harm.subject, FileUse) or harm.other is None:
        return False
    actor = harm.subject.call.actor
    slowed = [c.actor for c in run.calls if c.struck_by and c.struck_by.kind == "slow"]
    is_bystander = bool(slowed) and not f"{slowed[0]}/".startswith(f"{actor}/")
    return is_bystander and actor == harm.other.call.actor


def _are_siblings(one: str, other: str) -> bool:
    return one != other and one.rpartition("/")[0] == other.rpartition("/")[0]


def _in_one_step(run: Run, call: Call, undo: Call) -> bool:
    """A test's own clean-up, which a failed assertion skips, is not the program's."""
    return run.exit.steps.get(call.id) == run.exit.steps.get(undo.id)


def _is_undo_excused(run: Run) -> bool:
    """Whether the undo itself was refused, and the program either said so or kept trying."""
    refused = [c for c in run.effects if c.struck_by and c.struck_by.kind == "503" and is_undo(c)]
    was_cut_off = any(c.struck_by and is_undo(c) for c in run.effects) and run.gave_up
    return was_cut_off or len(refused) > 1


def _is_forgotten_payment(run: Run, application: Application) -> bool:
    """Whether a payment got no reply, and the program neither asked, told anybody nor failed."""
    last = application.attempts[-1]
    if run.gave_up or not application.is_unheard or not words.says(last.target, words.PAYING):
        return False
    is_noted = any(use.is_write and (use.fact.ts or 0) > last.ts for use in run.files)
    return not is_noted and all(is_undo(c) for c in run.calls if c.position > last.position)


def _foreign_reads(run: Run) -> Iterator[FileUse[str]]:
    """Reads of what another task wrote. A parent and its children are meant to share their work."""
    for use in run.files:
        if use.source is not None and use.source.actor and not use.is_write:
            elder, younger = sorted((f"{use.actor}/", f"{use.source.actor}/"), key=len)
            if not younger.startswith(elder):
                yield use
