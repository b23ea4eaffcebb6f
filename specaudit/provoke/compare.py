"""Finds the harm in a faulted run, with the clean runs as the statement of what was meant."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator
from itertools import chain, combinations, product
from operator import attrgetter
from typing import NamedTuple

from specaudit.adapters.record.files import FileUse
from specaudit.provoke.applications import Application, applications, is_undo, may_take_along
from specaudit.provoke.runs import Call, Run
from specaudit.recorder import updates, words

_MOST_PAIRED = 200  # of one line's calls, for the search for the most alike pair
_CONTENT, _SITE, _STACK = map(attrgetter, ("content", "site", "call.stack"))

Cause = tuple[str, str, str | None]  # a rule, and the effect and line that break it


class Harm(NamedTuple):
    """Something that a run left wrong. `rule` is the rule that proves it."""

    rule: str
    subject: Application | FileUse[str]  # what was done again, left standing or undone; or a read
    other: Application | None = None  # the call, or the undo, that makes it wrong
    is_exact: bool = False  # else it rests on a likeness, and needs more runs to confirm it
    is_by_name: bool = False  # only the call's name says that it needs an undo

    @property
    def cause(self) -> Cause:
        """The same for every fault that reaches one mistake."""
        if isinstance(self.subject, FileUse):
            return self.rule, "", self.subject.fact.at
        return self.rule, self.subject.call.effect, self.subject.call.at


class CleanRuns:
    """The most that any run with no fault did."""

    def __init__(self, runs: list[Run]) -> None:
        self._made = [applications(run) + _rows(run) for run in runs]
        self.effects = {call.effect for run in runs for call in run.effects}
        self.by_content, self.by_site, self.by_stack = map(self._most, (_CONTENT, _SITE, _STACK))
        self.foreign_reads = {use.fact.at for run in runs for use in _foreign_reads(run)}
        self.most_undos = Counter[str]()  # of one application, by its effect
        self.cleaned_up: set[Hashable] = set()  # the sites whose work the program itself undoes
        for run, made in zip(runs, self._made, strict=True):
            for each in (each for each in made if each.undos):
                self.most_undos |= Counter({each.call.effect: len(each.undos)})
                # A test's own clean-up, which a failed assertion skips, is not the program's.
                if run.exit.steps.get(each.call.id) == run.exit.steps.get(each.undos[0].call.id):
                    self.cleaned_up.add(each.site)
        # Such a field, as a nonce is, has no value in common between two clean runs.
        first, second = map(_values_by_field, runs[:2])
        self._volatile = {name for name in first if first[name].isdisjoint(second[name])}

    def _most(self, key: Callable[[Application], Hashable]) -> Counter[Hashable]:
        most = Counter[Hashable]()
        for made in self._made:
            most |= Counter(key(each) for each in made if each.stands)
        return most

    def most_of(self, effects: set[str]) -> int:
        return max(_standing_of(effects, made) for made in self._made)

    def differences(self, one: Call, other: Call) -> list[str]:
        """The fields of both that differ, and that do not differ from run to run anyway."""
        return [
            name
            for name, value in one.steady_fields.items()
            if other.fields.get(name, value) != value
            and (one.effect, name) not in self._volatile
            and not words.says(name, words.COUNTING)
        ]


class Comparison:
    """One run, beside the clean ones."""

    def __init__(self, run: Run, clean: CleanRuns) -> None:
        self._run, self._clean = run, clean
        self.made = applications(run, clean.effects if run.scenario else None)
        self._standing = [a for a in self.made if a.stands and not a.call.entry.repeatable]

    def harms(self, undoable: Container[str]) -> list[Harm]:
        """The surest first. `undoable` has the effects that any run has been seen to undo."""
        found: list[Harm] = []
        blamed: set[object] = set()
        duplicates = chain(self._equal_repeats(), self._repeats_of_a_line(), self._stand_ins())
        for harm in chain(duplicates, self._losers(), self._leaks()):
            involved = {harm.subject, harm.other} - {None}
            if blamed.isdisjoint(involved) and not self._is_ticking(harm):
                found.append(harm)
                blamed |= involved
        found += [harm for harm in self._half_undone(undoable) if harm.subject not in blamed]
        found += [*self._bad_undos(), *self._collisions(), *self._aborted_reads()]
        return [*found, *self._repeated_rows()]

    def _is_ticking(self, harm: Harm) -> bool:
        """A task that acts on a timer acts more often in a run that a slow reply made longer."""
        if isinstance(harm.subject, FileUse) or harm.other is None:
            return False
        actor = harm.subject.call.actor
        slowed = [c.actor for c in self._run.struck if c.struck_by and c.struck_by.kind == "slow"]
        return bool(slowed) and actor == harm.other.call.actor and not _is_within(slowed[0], actor)

    # Duplicates

    def _equal_repeats(self) -> Iterator[Harm]:
        """The same call stands more often than in any clean run."""
        for content, equal in _grouped(self._standing, _CONTENT).items():
            first, meant = equal[0].call, self._clean.by_content[content]
            if len(equal) <= max(meant, 1):
                continue
            if meant or self._clean.by_site[equal[0].site] or self._is_fallback(first):
                is_surplus = self._is_more(first)
            else:
                # A failure path may raise its alert once for each failure.
                equal = [each for each in equal if each.call.path == first.path]
                if len(equal) <= sum(call.content != first.content for call in self._run.struck):
                    continue
                is_surplus = False
            if is_surplus or any(each.is_unheard for each in equal[:-1]):
                yield Harm("duplicate-effect", *self._twins(equal), is_exact=True)

    def _twins(self, equal: list[Application]) -> tuple[Application, Application]:
        """Of equal calls, some of which were meant, the likeliest first and repeat."""
        extra = _beyond(self._clean.by_site, equal, _SITE)
        return min(
            combinations(equal[:_MOST_PAIRED], 2),
            key=lambda two: (
                not two[0].is_unheard,
                two[1] not in extra,
                two[0].site != two[1].site,
            ),
        )

    def _repeats_of_a_line(self) -> Iterator[Harm]:
        """One place in the program acted more often than in any clean run, in other words."""
        new = _beyond(self._clean.by_content, self._standing, _CONTENT)
        for stack, group in _grouped(self._standing, _STACK).items():
            is_busier = 0 < self._clean.by_stack[stack] < len(group)
            if is_busier and self._is_more(*(each.call for each in group)):
                pairs = combinations(group[:_MOST_PAIRED], 2)
                if repeats := [two for two in pairs if two[1] in new and self._is_repeat(*two)]:
                    yield self._likely_duplicate(*min(repeats, key=self._distance))

    def _stand_ins(self) -> Iterator[Harm]:
        """A call that the program never heard back from was made again, from elsewhere."""
        unheard = [each for each in self._standing if each.is_unheard]
        for first, again in product(unheard, _beyond(self._clean.by_site, self._standing, _SITE)):
            one, other = first.call, again.call
            is_next_step = one.effect != other.effect and self._clean.by_site[again.site]
            is_candidate = other.position > one.position and not is_next_step
            if is_candidate and self._stands_in(one, other) and self._is_more(one, other):
                yield self._likely_duplicate(first, again)

    def _repeated_rows(self) -> Iterator[Harm]:
        """A row of a kind that clean runs write stands twice, where they write fewer."""
        surplus = _beyond(self._clean.by_site, _rows(self._run), _SITE)
        for content, equal in _grouped(list(surplus), _CONTENT).items():
            is_repeated = len(equal) > max(self._clean.by_content[content], 1)
            if is_repeated and self._clean.by_site[equal[0].site]:
                yield Harm("duplicate-effect", equal[0], equal[1])

    def _likely_duplicate(self, first: Application, again: Application) -> Harm:
        is_alike = first.is_unheard and not self._clean.differences(first.call, again.call)
        is_exact = is_alike and first.call.effect == again.call.effect
        return Harm("duplicate-effect", first, again, is_exact)

    def _distance(self, pair: tuple[Application, Application]) -> tuple[int, bool]:
        first, again = pair
        return len(self._clean.differences(first.call, again.call)), not first.is_unheard

    def _is_more(self, *calls: Call) -> bool:
        """Whether their effects, taken together, stand more often than in any clean run."""
        effects = {call.effect for call in calls}
        return _standing_of(effects, self._standing) > self._clean.most_of(effects)

    def _is_repeat(self, first: Application, again: Application) -> bool:
        """Whether two calls from one place in the program mean the same act."""
        if again.builds_on is first:
            return True
        one, other = first.call, again.call
        if one.effect != other.effect:
            is_race = self._run.first_fault == "slow" and one.actor != other.actor
            is_rival = is_race and not _is_notice(one, other)
            return is_rival or (first.is_unheard and self._stands_in(one, other))
        differences = self._clean.differences(one, other)
        if any(map(other.is_prose, differences)):
            return self._is_reworded(one, other, differences)
        if first.is_unheard:
            return True
        # A message that says which attempt it is about is meant once for each.
        is_numbered = any(words.says(name, words.COUNTING) for name in other.fields)
        return not differences and not (is_numbered and words.says(other.target, words.MESSAGING))

    def _is_fallback(self, call: Call) -> bool:
        return any(self._stands_in(c, call) for c in self._run.struck if c.role == "effect")

    def _stands_in(self, one: Call, other: Call) -> bool:
        """Whether the other call does the work of the one, and does not just mention it."""
        if _is_notice(one, other) or _updates(other, one):
            return False
        differences = self._clean.differences(one, other)
        ours, theirs = set(one.steady_fields.values()), set(other.steady_fields.values())
        shared = len(ours & theirs)
        are_payments = all(words.says(each.target, words.PAYING) for each in (one, other))
        if one.effect == other.effect and not (are_payments and differences):
            return not differences or self._is_reworded(one, other, differences)
        if are_payments or words.verb(one.target) == words.verb(other.target):
            return shared > 0 and not _is_readdressed(differences)
        is_alike = shared > 0 and (theirs <= ours or 3 * shared >= 2 * len(ours))
        return is_alike and not self._run.gave_up

    def _is_reworded(self, one: Call, other: Call, differences: list[str]) -> bool:
        """Only a model says the same in other words. A program's are another message."""
        is_by_model = other.tool is not None or self._run.asks_a_model_between(one, other)
        return is_by_model and not _is_readdressed(differences)

    # Work that should have been undone

    def _losers(self) -> Iterator[Harm]:
        """A slow task was cancelled with its work in place, and a rival's was done as well."""
        cancelled = {call.actor for call in self._run.calls if call.is_cancelled}
        for loser, (left, *_) in _grouped(self._standing, attrgetter("call.actor")).items():
            for won in self._standing if loser in cancelled and not self._run.gave_up else ():
                is_rival = _are_siblings(won.call.actor, left.call.actor)
                is_new = not self._clean.by_site[won.site]
                if is_rival and is_new and not _is_notice(left.call, won.call):
                    yield Harm("orphaned-effect", left, won)

    def _leaks(self) -> Iterator[Harm]:
        """Clean runs undo it, and this one does not."""
        for site, left in _grouped(self._standing, _SITE).items() if self._could_undo() else ():
            # A program that stops when it hears nothing back has no id to undo it by.
            known = [each for each in left if not (self._run.gave_up and each.is_unheard)]
            if site in self._clean.cleaned_up and len(known) > self._clean.by_site[site]:
                yield Harm("missing-compensation", known[0], is_exact=True)

    def _half_undone(self, undoable: Container[str]) -> Iterator[Harm]:
        """The run rolled back, and left a payment, a hold or a part that other runs undo."""
        run = self._run
        undone = [a for a in self.made if a.sure_undos and a.site not in self._clean.cleaned_up]
        if not (run.struck and undone and self._could_undo()):
            return
        end = max(each.undos[-1].call.position for each in undone)
        if any(self._clean.by_stack[a.call.stack] for a in self.made if a.call.position > end):
            return  # it went on with its work
        # What came before the last success of the failed step belongs to an earlier piece of work.
        failed = run.struck[0]
        done = [c for c in run.calls if c.target == failed.target and c.content != failed.content]
        start = max((c.position for c in done if c.position < failed.position), default=-1)
        # With no answer through a whole outage, a program cannot know what there is to undo.
        is_outage = sum(injection.times for injection in run.scenario) > 1
        actors, surplus = {a.call.actor for a in undone}, {a.content for a in undone}
        for each in self.made:
            is_part = start < each.call.position < end and each.call.actor in actors
            is_excused = (each.is_unheard and is_outage) or each.content in surplus
            if not is_part or not each.stands or is_excused:
                continue
            harm = Harm("missing-compensation", each, undone[-1].undos[-1])
            if each.call.effect in undoable or self._is_forgotten_payment(each):
                yield harm
            elif self._is_passed_over(each, undone):
                yield harm._replace(is_by_name=True)

    def _could_undo(self) -> bool:
        """Not if it was stopped, or if its undo failed and it either said so or kept trying."""
        struck = [call for call in self._run.struck if call.role == "effect" and is_undo(call)]
        refusals = sum(not call.is_unheard for call in struck)
        return not (self._run.exit.is_cut_short or (struck and self._run.gave_up) or refusals > 1)

    def _is_forgotten_payment(self, application: Application) -> bool:
        """Whether a payment got no reply, and the program neither asked, told nor failed."""
        run, last = self._run, application.attempts[-1]
        if run.gave_up or not application.is_unheard or not words.says(last.target, words.PAYING):
            return False
        return self._only_undoes_after(last)

    def _is_passed_over(self, application: Application, undone: list[Application]) -> bool:
        """Whether a rollback went back past a payment or a hold that the program knew of."""
        call, failed = application.call, self._run.struck[0]
        earlier = [each for each in undone if each.call.position < call.position]
        if not earlier or application.is_unheard or call.entry.effect_class is not None:
            return False
        if not words.says(call.target, words.PAYING | words.HOLDING):
            return False
        last_try = [each for each in self._run.calls if each.target == failed.target][-1]
        is_taken_along = any(may_take_along(each, call) for each in earlier)
        return not is_taken_along and self._only_undoes_after(last_try)

    def _only_undoes_after(self, last: Call) -> bool:
        """Whether the program asked nothing, told nobody and noted nothing in a file."""
        is_noted = any(use.is_write and (use.fact.ts or 0) > last.ts for use in self._run.files)
        return not is_noted and all(map(is_undo, self._run.after(last)))

    # Keys, undos and reads

    def _collisions(self) -> Iterator[Harm]:
        """A call that was answered has its key used again for another, which is then dropped."""
        for each in self.made:
            first = each.call
            if not first.key or each.undos or words.threads_by_key(first.target):
                continue
            for later in each.attempts[1:]:
                names = [n for n in self._clean.differences(first, later) if not later.is_prose(n)]
                is_other = names and not self._is_reworded(first, later, names)
                if is_other and later.key == first.key and not first.is_unheard:
                    yield Harm("key-collision", each, Application([later]))

    def _bad_undos(self) -> Iterator[Harm]:
        """Something is undone twice, or is asked for under its old key after its undo."""
        for each in (each for each in self.made if each.sure_undos):
            first, *others = undos = each.sure_undos
            again = [undo for undo in others if undo.call.effect == first.call.effect]
            if len(again) >= max(self._clean.most_undos[each.call.effect], 1):
                second = again[0].call
                if second.receipt or words.says(second.target, words.REPAYING):
                    yield Harm("double-compensation", each, again[0], is_exact=True)
            last = each.attempts[-1]
            is_relied_on = last.position > undos[-1].call.position and not self._run.gave_up
            if is_relied_on and last.receipt and last.key and last.key == each.call.key:
                yield Harm("undone-winner", each, undos[-1])

    def _aborted_reads(self) -> Iterator[Harm]:
        """A line that reads no other task's work in clean runs read some that was then removed."""
        for use in _foreign_reads(self._run) if not self._run.gave_up else ():
            if use.source and use.source.undone and use.fact.at not in self._clean.foreign_reads:
                yield Harm("aborted-read", use)


def _rows(run: Run) -> list[Application]:
    return [Application([row]) for row in run.rows]


def _grouped(
    made: list[Application], key: Callable[[Application], Hashable]
) -> dict[Hashable, list[Application]]:
    groups = defaultdict(list)
    for each in made:
        groups[key(each)].append(each)
    return groups


def _beyond(
    most: Counter[Hashable], made: list[Application], key: Callable[[Application], Hashable]
) -> dict[Application, None]:
    """Those of a kind that there are more of than `most` says, as an ordered set."""
    counts = Counter(map(key, made))
    return {each: None for each in made if counts[key(each)] > most[key(each)]}


def _standing_of(effects: set[str], made: list[Application]) -> int:
    return sum(each.stands and each.call.effect in effects for each in made)


def _values_by_field(run: Run) -> dict[tuple[str, str], set[str]]:
    values = defaultdict(set)
    for call in run.effects:
        for name, value in call.fields.items():
            values[call.effect, name].add(value)
    return values


def _is_notice(failed: Call, call: Call) -> bool:
    """Whether a call tells somebody about another that failed."""
    if any(words.says(name, words.FAILING) for name in call.fields if name not in failed.fields):
        return True
    if call.effect == failed.effect:
        return False
    new_words = set(words.words(call.target)) - set(words.words(failed.target))
    is_message, was_message = (words.says(c.target, words.MESSAGING) for c in (call, failed))
    has_prose, had_prose = (any(map(c.is_prose, c.fields)) for c in (call, failed))
    is_alert = not new_words.isdisjoint(words.ALERTING)
    return is_alert or (is_message and not was_message) or (has_prose and not had_prose)


def _updates(update: Call, made: Call) -> bool:
    """Whether it is a `PUT /entries/17` after a `POST /entries`, as in "create, or else update"."""
    item = update.target.partition(" ")[2].rpartition("/")[0]
    return update.method in updates.METHODS and made.target == f"POST {item}"


def _is_readdressed(differences: list[str]) -> bool:
    return any(words.says(name, words.ADDRESSING) for name in differences)


def _is_within(actor: str | None, ancestor: str | None) -> bool:
    return f"{actor}/".startswith(f"{ancestor}/")


def _are_siblings(one: str, other: str) -> bool:
    return one != other and one.rpartition("/")[0] == other.rpartition("/")[0]


def _foreign_reads(run: Run) -> Iterator[FileUse[str]]:
    """Reads of what another task wrote. A parent and its children are meant to share their work."""
    for use in run.files:
        writer = use.source.actor if use.source and not use.is_write else None
        if writer and not _is_within(use.actor, writer) and not _is_within(writer, use.actor):
            yield use
