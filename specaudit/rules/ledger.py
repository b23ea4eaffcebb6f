"""The service's own ledger agrees with the journal. These rules need `--ledger`."""

from collections.abc import Iterator

from specaudit.graph.describe import what_sent
from specaudit.graph.model import Difference, DifferenceKind, Graph
from specaudit.rules.rule import Breach, Family
from specaudit.text import clip

family = Family("ledger", "the service's own ledger agrees with the journal")


@family.rule("harm", advice="undo the further application at the service")
def applied_again(graph: Graph) -> Iterator[Breach]:
    """The service applied a call more often than the journal shows.

    The ledger has a further row with the key or the args of a logged call. Something below the
    journal sent the call again, such as a client, a proxy or a queue, or the service did not honour
    the key.

    Undo the further application. Find the retry that is not logged, and see that the key reaches
    the service.

    Failing:
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","receipt":"ch_1"}
    Fixed:
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","receipt":"ch_1"}
        {"type":"effect","effect":"charge","intent":"tip","key":"o7","receipt":"ch_2"}
    Ledger:
        receipt,key
        ch_1,o7
        ch_2,o7
    """
    for difference in _of_kind(graph, "extra"):
        assert difference.row is not None
        yield Breach(
            step=difference.row,
            effect=difference.effect,
            certain=difference.certain,
            final=difference.sent is None,
            message=f"the service {'applied' if difference.certain else 'may have applied'} "
            f"{_subject(difference)} more often than it was logged",
            role="applied again, with no line for it",
            related=[(difference.sent, "logged once"), (difference.twin, "applied here")],
            fix="undo the further one; find what sends it again, such as a client's own retries, "
            "and see that its key reaches the service",
            group=_group(difference),
        )


@family.rule("harm", advice="ask the service, and send it again if it is still wanted")
def never_applied(graph: Graph) -> Iterator[Breach]:
    """A call is logged as ok, and the service does not have it.

    The ledger has no row with the call's receipt, key or args, or its row says that it was not
    applied. A call that lies more than an hour outside the time of the export's rows is not judged.

    See that the export is whole. Then send the call again, and log `ok` only once the service has
    said that it applied the call, not when it has merely accepted it.

    Failing:
        {"type":"effect","effect":"charge","intent":"o7","receipt":"ch_1"}
        {"type":"effect","effect":"charge","intent":"o8","receipt":"ch_2"}
    Fixed:
        {"type":"effect","effect":"charge","intent":"o7","receipt":"ch_1"}
        {"type":"effect","effect":"charge","intent":"o8","outcome":"failed"}
    Ledger:
        receipt,key
        ch_1,
    """
    for difference in _of_kind(graph, "missing"):
        assert difference.sent is not None
        row = difference.row
        answer = "has no row for it" if row is None else f"has it as {clip(row.status or '')}"
        if not difference.certain:
            answer += ", nor for any other call, so it may be the wrong export"
        yield Breach(
            step=difference.sent,
            effect=difference.effect,
            certain=difference.certain,
            final=row is not None,
            message=f"{_subject(difference)} is logged as ok, but the service's ledger {answer}",
            role="logged as ok",
            related=[(row, "not applied")],
            fix="see that the export is whole, then send it again; log ok only once the service "
            "has applied a call",
        )


@family.rule("harm", advice="see to what was done because it seemed to have failed")
def applied_despite_failure(graph: Graph) -> Iterator[Breach]:
    """A call is logged as failed, and the service applied it.

    Whatever the program did about the failure, such as a retry or a fallback, rested on a mistake.
    The other rules, and the plan, count the call as applied.

    Treat a timeout, a lost connection or a 5xx as `unknown`, and ask the service before acting.

    Failing:
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","outcome":"failed"}
    Fixed:
        {"type":"effect","effect":"charge","intent":"pay","key":"o7","outcome":"unknown"}
    Ledger:
        receipt,key
        ch_1,o7
    """
    for difference in _of_kind(graph, "applied"):
        assert difference.row is not None
        yield Breach(
            step=difference.row,
            effect=difference.effect,
            final=True,
            message=f"{_subject(difference)} is logged as failed, but the service applied it",
            role="applied here",
            related=[(difference.sent, "logged as failed")],
            fix="check what was done because of the failure; from now on, treat only a refusal "
            "as failed",
            group=_group(difference),
        )


@family.rule("harm", advice="find out who made this call, and undo it if nobody meant it")
def unlogged_effect(graph: Graph) -> Iterator[Breach]:
    """The service applied a call that no line of the journal explains.

    No logged call has the row's receipt, key or args. Rows outside the journal's time are left
    alone, if both have times.

    Find who made the call. If it is another program's, leave its rows out of the export. If it is
    this one's, log each call as `unknown` before sending it, so that a crash cannot hide it.

    Failing:
        {"type":"effect","effect":"charge","intent":"o7","receipt":"ch_1"}
    Fixed:
        {"type":"effect","effect":"charge","intent":"o7","receipt":"ch_1"}
        {"type":"effect","effect":"charge","intent":"o8","key":"o8","outcome":"unknown"}
    Ledger:
        receipt,key
        ch_1,o7
        ch_2,o8
    """
    for difference in _of_kind(graph, "unlogged"):
        assert difference.row is not None
        doubt = "" if difference.certain else "; it may lie just outside the journal's time"
        yield Breach(
            step=difference.row,
            effect=difference.effect,
            certain=difference.certain,
            final=True,
            message=f"the service applied a call of {clip(difference.effect)} that no line "
            f"explains{doubt}",
            role="applied, with no line for it",
            fix="find who made the call; log each call as unknown before sending it",
        )


def _of_kind(graph: Graph, kind: DifferenceKind) -> Iterator[Difference]:
    return (difference for difference in graph.differences if difference.kind == kind)


def _subject(difference: Difference) -> str:
    return what_sent(difference.sent) if difference.sent else clip(difference.effect)


def _group(difference: Difference) -> object:
    return difference.sent and difference.sent.call.intent
