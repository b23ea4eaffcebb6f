"""One intent, one key, one application."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from specaudit.graph.applications import key_age, key_expired
from specaudit.graph.describe import what, what_sent, who
from specaudit.graph.effects import attempts_of, in_another_scope, was_dropped
from specaudit.graph.model import (
    NEVER,
    Application,
    Attempt,
    Branch,
    Graph,
    Intent,
    Undo,
    differ,
    same,
)
from specaudit.rules.choices import Choices
from specaudit.rules.rule import Breach, Family, near_miss
from specaudit.text import clip, series

family = Family("key-scope", "one intent, one key, one application")

_USUAL_KEY_TTL = 24 * 3600
_SHARED_KEY_WARNING = (
    "Branches then share one application, so a loser must not undo what a winner holds "
    '(undone-winner). If each branch needs its own, declare once_per = "branch"'
)


@family.rule("hazard")
def missing_key(graph: Graph) -> Iterator[Breach]:
    """A speculative attempt has no idempotency key.

    An `idempotent` or `compensable` effect is safe to speculate only under a key: without one, the
    service cannot tell a sibling's call, or a retry, from a new request.

    Send a key made of the merge unit and the intent, and log it. If the service goes by the
    arguments alone (a DELETE, an "ensure"), declare the effect `keyless`.

    Failing:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"notify","intent":"delay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"notify","intent":"delay","key":"u1:delay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    for attempt in graph.attempts:
        if attempt.key is None and attempt.speculative and attempt.declaration.needs_key:
            yield Breach(
                step=attempt,
                final=True,
                message=f"{who(attempt.branch)} sent {what(attempt)} with no key while speculative",
                role="no key",
                fix=f"send {_right_key(attempt)}; "
                "if equal args are applied once, declare the effect keyless",
            )


@family.rule("hazard")
def empty_key(graph: Graph) -> Iterator[Breach]:
    """A call or an undo is sent with an empty idempotency key.

    An empty key usually comes from a template whose value was missing. Some services take it for
    no key, and apply a retry again. Others take it for a key like any other, and drop every later
    call that has it.

    Check that the key is not empty before sending. If the call needs no key, leave the field out.

    Failing:
        {"type":"register","effect":"reset","class":"idempotent"}
        {"type":"effect","effect":"reset","intent":"first","key":""}
    Fixed:
        {"type":"register","effect":"reset","class":"idempotent"}
        {"type":"effect","effect":"reset","intent":"first","key":"user-7:first"}
    """
    for sent in graph.empty_keys:
        if isinstance(sent, Undo):
            keyed = not sent.manual and sent.compensator is not None and sent.compensator.keyed
        else:
            keyed = sent.declaration.keyed
        if keyed:
            yield Breach(
                step=sent,
                final=True,
                message=f"{who(sent.branch)} sent {what_sent(sent)} with an empty key",
                role="an empty key",
                fix="find what the key is made from, and refuse to send when that is missing",
            )


@family.rule("hazard")
def unstable_key(graph: Graph) -> Iterator[Breach]:
    """A branch repeats a call under a new key.

    The earlier attempt did not certainly fail and has not been undone, so the service may apply
    both. A new key is right only after a refusal or an undo.

    Derive the key from the merge unit and the intent, outside the retry loop. A time, a random
    number or a run id has no place in it.

    Failing:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"effect","effect":"notify","intent":"delay","key":"k1","outcome":"unknown"}
        {"type":"effect","effect":"notify","intent":"delay","key":"k2"}
    Fixed:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"effect","effect":"notify","intent":"delay","key":"k1","outcome":"unknown"}
        {"type":"effect","effect":"notify","intent":"delay","key":"k1"}
    """
    for attempt, earlier in graph.ask(_changed_keys):
        if earlier.branch is attempt.branch:
            yield Breach(
                step=attempt,
                final=earlier.outcome == "ok" and attempt.declaration.compensator is None,
                message=f"{who(attempt.branch)} sent {what(attempt)} again under a new key",
                role="a new key for the same intent",
                related=[(earlier, "the earlier key")],
                fix=f"keep {_right_key(attempt)} across retries",
            )


@family.rule("hazard")
def aged_key(graph: Graph) -> Iterator[Breach]:
    """A call of unknown outcome is sent again under a key that is more than a day old.

    Services forget keys: Stripe may after 24 hours, and many do sooner. After that a retry is a new
    request, and the first one may have been applied too. It is not reported if the effect declares
    its `key_ttl`, or if the receipts show that the service took the two for one.

    Ask the service what became of the first call, instead of sending it again. If the service keeps
    keys for longer, say so in `key_ttl`.

    Failing:
        {"type":"register","effect":"charge","class":"idempotent"}
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","outcome":"unknown","ts":0}
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","ts":259200}
    Fixed:
        {"type":"register","effect":"charge","class":"idempotent","key_ttl":604800}
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","outcome":"unknown","ts":0}
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","ts":259200}
    """
    for application in graph.applications:
        first = application.first
        if first.outcome != "unknown" or first.key is None or first is application.last:
            continue
        if not first.declaration.keyed or first.declaration.key_ttl is not None:
            continue
        for again in application.attempts[1:]:
            is_new = again.outcome != "failed" and not same(first.receipt, again.receipt)
            if is_new and (age := key_age(first, again)) > _USUAL_KEY_TTL:
                yield Breach(
                    step=again,
                    message=f"{who(again.branch)} sent {what(again)} again {age / 3600:,.0f} hours "
                    "after its first try, and the service may have forgotten the key by then",
                    role="sent again under an old key",
                    related=[(first, "its outcome is unknown")],
                    fix="ask the service about the first try instead; if it keeps keys for longer "
                    "than a day, declare key_ttl",
                )
                break
            if again.outcome == "ok":
                break


@family.rule("hazard")
def branch_scoped_key(graph: Graph) -> Iterator[Breach]:
    """A key depends on the branch that sends it.

    Either two branches sent one intent under different keys, or a speculative attempt's key spells
    out its branch's name and no other branch used that key. A key spells out a name that stands in
    it between characters that are neither letters nor digits, beside the unit, scope, intent or
    effect. A name that is all digits, or that also stands in one of those or in the args, does not
    count.

    Build the key from the outermost unit in doubt and the intent. Branches then share one
    application, so the rollback of a loser must leave alone what a winner holds: see
    `undone-winner`. Where each branch is meant to have its own, declare `once_per = "branch"`.

    Failing:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"notify","intent":"delay","key":"u1:A:delay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"notify","intent":"delay","key":"u1:delay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    reported = set()
    for attempt, earlier in graph.ask(_changed_keys):
        if earlier.branch is not attempt.branch:
            reported.add(attempt)
            yield Breach(
                step=attempt,
                final=earlier.outcome == "ok" and attempt.declaration.compensator is None,
                message=f"{who(earlier.branch, attempt.branch)} and "
                f"{who(attempt.branch, earlier.branch)} sent {what(attempt)} under different keys",
                role="another key for the same intent",
                related=[(earlier, "the first key")],
                fix=f"leave the branch out of the key: use {_right_key(attempt)}. {_SHARED_KEY_WARNING}",
            )
    for attempt in _keys_that_name_their_branch(graph):
        if attempt not in reported:
            yield Breach(
                step=attempt,
                message=f"{who(attempt.branch)}'s key for {what(attempt)} spells out the branch's "
                "name, so no sibling can share it",
                role="the key names the branch",
                fix=f"leave the branch out of the key: use {_right_key(attempt)}. {_SHARED_KEY_WARNING}",
            )


@family.rule("harm", advice="see whether the first call's args will do")
def key_collision(graph: Graph) -> Iterator[Breach]:
    """Two different requests are sent under one key.

    The later call differs from the first in its args, `intent` or scope, so the service dropped or
    refused it, and the first one's content stands. It is only a hazard where the later call is a
    lost branch's. A unit that was aborted and is run again may use its keys again.

    Put the unit and the intent in the key. Where branches word one intent differently, defer it so
    that the winner's wording is sent. List args that may differ harmlessly in `ignore_args`.

    Failing:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"effect","effect":"notify","intent":"delay","key":"order-7"}
        {"type":"effect","effect":"notify","intent":"refund","key":"order-7"}
    Fixed:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"effect","effect":"notify","intent":"delay","key":"order-7:delay"}
        {"type":"effect","effect":"notify","intent":"refund","key":"order-7:refund"}
    """
    for attempt in graph.attempts:
        first = attempt.application.first if attempt.application else attempt
        if first.intent is attempt.intent and first.args == attempt.args:
            continue
        if first.key != attempt.key or attempt.key is None or not attempt.declaration.keyed:
            continue
        if clash := collision(first, attempt):
            difference, fix = clash
            lost = attempt.branch.lost
            certain = lost or (first.outcome == "ok" and attempt.branch.survivor)
            yield Breach(
                step=attempt,
                kind="hazard" if lost else None,
                in_plan="yes" if lost or was_dropped(attempt) else "no",
                certain=certain,
                message=f"{who(attempt.branch, first.branch)} sent {what(attempt)} under a key "
                f"already used {difference}, so the service "
                f"{'dropped or refused' if certain else 'may have dropped'} it",
                role="the same key, for another request",
                related=[(first, "the key is taken here")],
                fix=fix,
            )


@family.rule("harm", advice="no undo takes this back; see to whoever it reached")
def duplicate_effect(graph: Graph) -> Iterator[Breach]:
    """What was meant to happen once happened again.

    An application started while an earlier one of the same intent stood, and no idempotent
    compensator ever undid either. The message gives the cause: no key, another key, an expired
    key, or a service that ignored the key.

    Undo the surplus one, and log that. Send every attempt of one intent under one key. If the
    service takes no keys, send the call once, after the merge, and after a timeout ask the service
    before trying again. If the repeat was meant, give it an `intent` of its own.

    Failing:
        {"type":"register","effect":"capture","class":"irreversible"}
        {"type":"effect","effect":"capture","intent":"pay","id":"e1","outcome":"unknown"}
        {"type":"effect","effect":"capture","intent":"pay"}
    Fixed:
        {"type":"register","effect":"capture","class":"irreversible"}
        {"type":"effect","effect":"capture","intent":"pay","id":"e1","outcome":"unknown"}
        {"type":"result","of":"e1","outcome":"failed"}
        {"type":"effect","effect":"capture","intent":"pay"}
    """
    reworded = {step for step, cause in graph.causes.items() if cause.reworded}
    for intent in graph.intents:
        if intent.applications is None or len(intent.applications) == 1:
            continue
        for earlier, later in _overlapping(intent.applications):
            inferred = earlier.first in reworded or later.first in reworded
            yield _duplicate(earlier, later, inferred=inferred)


@duplicate_effect.any_winner
def _duplicate_effects_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for intent in graph.intents:
        if intent.applications is None or len(intent.applications) == 1:
            continue
        standing: dict[Branch, Application] = {}  # until the clean-up after the branch's loss
        for application in intent.applications:
            again, branch = application.first, application.first.branch
            if not (branch.lost and (winners := choices.to_keep(again))):
                continue
            if choices.worked_after(application.undone_at, branch, alone=True):
                continue
            earlier = standing.setdefault(branch, application)
            if earlier is not application and earlier.undone_at > again.position:
                yield near_miss(
                    again,
                    winners,
                    f"its {what(again)} would have been done twice",
                    "done again",
                    [(earlier.first, "done here")],
                    "send every attempt of one intent under one key, within the key's lifetime",
                )


@family.rule("hazard")
def repeated_effect(graph: Graph) -> Iterator[Breach]:
    """An irreversible call is made again with equal args, and nothing shows that this was meant.

    The first call had succeeded, so this is no retry after a timeout. It may be a second order for
    the same thing. It may as well be a job that was delivered twice, or a step that a framework
    ran again, and then the customer has it twice.

    If each call is meant, give each an `intent` of its own, or declare the effect `repeatable`.
    Otherwise make the call once, or send a key that the service honours.

    Failing:
        {"type":"register","effect":"remind","class":"irreversible"}
        {"type":"effect","effect":"remind","args":{"to":"c-1"}}
        {"type":"effect","effect":"remind","args":{"to":"c-1"}}
    Fixed:
        {"type":"register","effect":"remind","class":"irreversible"}
        {"type":"effect","effect":"remind","intent":"monday","args":{"to":"c-1"}}
        {"type":"effect","effect":"remind","intent":"friday","args":{"to":"c-1"}}
    """
    equal: dict[Intent, list[Intent]] = {}
    for intent, first in graph.repeats.items():
        equal.setdefault(first, [first]).append(intent)
    for intents in equal.values():
        # A further application of one intent is duplicate-effect's to report.
        applications = [intent.applications[0] for intent in intents if intent.applications]
        applications.sort(key=lambda application: application.first.position)
        for earlier, later in _overlapping(applications):
            again = later.first
            if not again.declaration.repeatable and not same(earlier.receipt, later.receipt):
                yield Breach(
                    step=again,
                    final=earlier.confirmed and later.confirmed,
                    message=f"{who(again.branch)} called {what(again)} again with equal args, "
                    "and nothing shows that this was meant",
                    role="called again",
                    related=[(earlier.first, "called here")],
                    fix="make the call once, or send a key; if each call is meant, "
                    f"declare repeatable = true for {clip(again.declaration.name)}",
                    group=intents[0],
                )


@family.rule("hazard")
def unsafe_resume(graph: Graph) -> Iterator[Breach]:
    """A resume would make a call again, and the call has no key.

    Some frameworks resume a paused step by running it again from its start, so whatever the step
    did before it paused is done again. The line's `cause.rerun_by` says that this call is in such
    a place. It is a hazard even if nobody resumed the run.

    Move the call after the pause or into a step of its own, or send a key that the service honours.

    Failing:
        {"type":"register","effect":"charge","class":"irreversible"}
        {"type":"effect","effect":"charge","intent":"pay","cause":{"rerun_by":"a resume of the node checkout"}}
    Fixed:
        {"type":"register","effect":"charge","class":"idempotent"}
        {"type":"effect","effect":"charge","intent":"pay","key":"o7:pay","cause":{"rerun_by":"a resume of the node checkout"}}
    """
    for attempt, cause in graph.causes.items():
        if cause.rerun_by is None or not isinstance(attempt, Attempt):
            continue
        declaration, applications = attempt.declaration, attempt.intent.applications or []
        safe = declaration.keyless or (declaration.keyed and attempt.key is not None)
        # Where it was in fact made again, duplicate-effect says so.
        stands_once = [a.first for a in applications if a.undone_by is None] == [attempt]
        if stands_once and not safe and not declaration.repeatable:
            yield Breach(
                step=attempt,
                message=f"{clip(cause.rerun_by)} would make {who(attempt.branch)} "
                f"call {what(attempt)} again, with no key that the service honours",
                role="it would be called again",
                fix="move the call after the pause or into a step of its own, or send a key",
            )


def _overlapping(applications: Iterable[Application]) -> Iterator[tuple[Application, Application]]:
    """Each application that began while an earlier one stood, after the best such witness."""
    standing: list[Application] = []
    for application in applications:
        if application.undos and _is_safely_undone(application):
            continue
        while standing and standing[-1].undone_at < application.first.position:
            standing.pop()
        if standing:
            yield standing[-1], application
        # The best witness comes last: one that is confirmed, and never undone.
        if not (standing and standing[-1].confirmed and standing[-1].undone_by is None):
            standing.append(application)


def _is_safely_undone(application: Application) -> bool:
    return any(undo.idempotent and undo.undoes(application) for undo in application.undos or ())


def _right_key(attempt: Attempt) -> str:
    scope = attempt.intent.scope
    if attempt.label is None or not isinstance(scope, str):
        return "one key derived from what the call means"
    return f"one key made of the scope and the intent, such as {clip(scope)}:{clip(attempt.label)}"


def _duplicate(earlier: Application, later: Application, *, inferred: bool) -> Breach:
    first, again = earlier.first, later.first
    declaration = again.declaration
    certain = earlier.confirmed and later.confirmed and not inferred
    if declaration.effect_class is None:
        cause = "it has no class, so no key is trusted"
        fix = "class the effect (`specaudit init` drafts a policy), then make sure it is sent once"
    elif declaration.irreversible and differ(first.key, again.key):
        cause = "it was sent under another key"
        fix = f"send every attempt under {_right_key(again)}, and see that the service honours it"
    elif declaration.irreversible and not (
        same(first.key, again.key) and differ(earlier.receipt, later.receipt)
    ):
        cause = "it has no key that the service honours"
        fix = (
            "send it once, where no retry, resume or sibling repeats it, and ask the service before "
            "trying again; or have the service honour a key"
        )
    elif declaration.keyless:
        cause = "the args differ, and the service goes by the args"
        fix = "send equal args for one intent, or list the volatile ones in ignore_args"
    elif first.key is None or again.key is None:
        cause = "no key was sent" if first.key == again.key else "one call had no key"
        fix = f"send every attempt under {_right_key(again)}"
    elif first.key != again.key:
        cause = "it was sent under another key"
        fix = f"send every attempt under {_right_key(again)}"
    elif key_expired(first, again):
        cause = f"the key had expired ({key_age(first, again):,g} s had passed)"
        fix = "decide within the key's lifetime, or remember the receipt and do not call again"
        certain = certain and differ(earlier.receipt, later.receipt)
    else:
        cause = "the service ignored the key (one key, two receipts)"
        fix = "check that the key reaches the service; until it is honoured, defer the effect"
    by = f"twice by {who(first.branch)}"
    if first.branch is not again.branch:
        by = f"by {who(first.branch, again.branch)} and again by {who(again.branch, first.branch)}"
    undo = later.undone_by or earlier.undone_by
    return Breach(
        step=again,
        certain=certain,
        final=certain and declaration.compensator is None,
        # One that no longer stands is in no list of the plan, though its undo was one more message.
        in_plan="yes" if undo is None else "no",
        message=f"{what(again)} {'was' if certain else 'may have been'} done {by}: {cause}",
        role="done again" if later.confirmed else "perhaps done again",
        related=[
            (first, "done here" if earlier.confirmed else "perhaps done here"),
            (undo, "an undo that is not idempotent"),
        ],
        fix=fix,
    )


def collision(first: Attempt, later: Attempt) -> tuple[str, str] | None:
    """How a call differs from the first under its key, and what to do about that."""
    if differ(first.label, later.label):
        return f"for {what(first)}", "put the intent in the key"
    if in_another_scope(first, later):
        return "in another scope", (
            'put the merge unit in the key; if it is one act whatever the unit, declare once_per = "history"'
        )
    if first.args is None or later.args is None or first.args == later.args:
        return None
    one, other = msgspec.json.decode(first.args), msgspec.json.decode(later.args)
    names = ""
    if isinstance(one, dict) and isinstance(other, dict):
        names = series([n for n in one | other if one.get(n, ...) != other.get(n, ...)])
    return f"with other args{names and f' ({names})'}", (
        "defer it, so that only the winner's args are sent; give different requests different "
        "keys; or list harmless differences in ignore_args"
    )


def _changed_keys(graph: Graph) -> list[tuple[Attempt, Attempt]]:
    """Attempts that bring a new key, each with a live earlier one: its own branch's if it has one."""
    changed = []
    for intent in graph.intents:
        if not intent.rekeyed:
            continue
        attempts = [a for a in attempts_of(intent) if a.key is not None]
        used: set[str | None] = set()
        live: dict[Branch | None, list[Attempt]] = defaultdict(list)  # under None, everyone's
        for attempt in attempts:
            if attempt.key not in used and attempt.declaration.keyed:
                earlier = _live(live[attempt.branch], attempt) or _live(live[None], attempt)
                if earlier is not None:
                    changed.append((attempt, earlier))
            used.add(attempt.key)
            if attempt.outcome != "failed":
                live[attempt.branch].append(attempt)
                live[None].append(attempt)
    return changed


def _live(attempts: list[Attempt], now: Attempt) -> Attempt | None:
    """The latest of these that has not been undone by now. Those that have are dropped."""
    while attempts:
        application = attempts[-1].application
        if (application.undone_at if application else NEVER) > now.position:
            return attempts[-1]
        attempts.pop()
    return None


def _keys_that_name_their_branch(graph: Graph) -> Iterator[Attempt]:
    suspects: dict[tuple[str, str | None], Attempt] = {}
    for attempt in graph.attempts:
        key = attempt.key
        if key is not None and attempt.branch.name in key and _names_branch(attempt, key):
            suspects.setdefault((attempt.declaration.name, key), attempt)
    for attempt in graph.attempts if suspects else ():
        use = attempt.declaration.name, attempt.key
        if (
            use in suspects
            and attempt.branch.unit
            and attempt.branch.name != suspects[use].branch.name
        ):
            del suspects[use]
    yield from suspects.values()


def _names_branch(attempt: Attempt, key: str) -> bool:
    name, declaration = attempt.branch.name, attempt.declaration
    if not (attempt.speculative and declaration.keyed) or declaration.once_per == "branch":
        return False
    if name.isdigit() or not _stands_in(name, key):
        return False
    parts = (
        attempt.unit and attempt.unit.name,
        attempt.intent.scope,
        attempt.label,
        declaration.name,
    )
    context = [part for part in parts if isinstance(part, str)]
    if not any(part in key for part in context):
        return False  # a hash, which spells a short name by chance
    return not any(_stands_in(name, text) for text in (*context, (attempt.args or b"").decode()))


def _stands_in(name: str, text: str) -> bool:
    start = text.find(name) if name else -1
    while start >= 0:
        end = start + len(name)
        if not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            return True
        start = text.find(name, start + 1)
    return False
