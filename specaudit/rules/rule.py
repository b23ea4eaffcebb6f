"""What a rule is, and what it yields."""

import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct

from specaudit.graph.dependencies import Dependency
from specaudit.graph.model import Graph, Step
from specaudit.graph.slices import Slice
from specaudit.rules.choices import Choices, Winners
from specaudit.text import clip

Kind = Literal["harm", "hazard"]
Related = list[tuple[Step | None, str]]  # steps with their roles; a step of None is left out


class Breach(Struct, kw_only=True, gc=False):
    """One breach of a rule, as a short proof over steps of the graph."""

    step: Step
    message: str
    role: str  # what that step did, as a label beside its line
    fix: str
    related: Related = []
    certain: bool = True
    final: bool = False  # no earlier or later line could clear it, so it holds in any slice
    kind: Kind | None = None  # where it is not the rule's own
    effect: str | None = None  # where the step does not say
    group: object = None  # breaches of one group are shown together; by default, one intent's
    # For a rule with `advice`: whether the plan's own lists repair this breach.
    in_plan: Literal["no", "yes", "if its write goes"] = "no"
    rederive: list[Dependency] | None = None
    rederive_complete: bool = True


Check = Callable[[Graph], Iterator[Breach]]
NearMisses = Callable[[Graph, Choices], Iterator[Breach]]


class Manual(NamedTuple):
    summary: str
    body: str
    failing: str
    fixed: str
    ledger: str | None  # the export that both journals are checked against


class Rule:
    """A check of the graph, with its manual, its advice on repair and its any-winner forms."""

    def __init__(
        self, check: Check, family: str, kind: Kind, advice: str | None, clean_up: bool
    ) -> None:
        self.name = check.__name__.replace("_", "-")
        self.check = check
        self.family = family
        self.kind = kind
        self.advice = advice  # what a person must do where no step of a plan repairs the harm
        self.clean_up = clean_up  # it reports a step that is missing, and may be just about to come
        self._near_misses: list[NearMisses] = []

    def breaches(self, graph: Graph) -> Iterator[Breach]:
        """What the rule finds in a closed graph."""
        return _judged(self.check(graph), graph)

    def any_winner(self, question: NearMisses) -> NearMisses:
        """Adds a form of this rule that finds harm which only the choice of winners prevented.

        It supposes a right clean-up after the other choice, so what an undo, a rollback or a flush
        can repair is no finding. An audit for each candidate would take the square of the run's
        length, so it asks instead which choice would turn a line into harm.
        """
        self._near_misses.append(question)
        return question

    def near_misses(self, graph: Graph) -> Iterator[Breach]:
        """What this rule would have found, had other branches won."""
        for question in self._near_misses:
            if (choices := graph.ask(Choices)).of:
                yield from _judged(question(graph, choices), graph)

    @cached_property
    def manual(self) -> Manual:
        """From the docstring: a summary line, prose, then journals under Failing: and Fixed:."""
        import ast
        import inspect

        docstring = inspect.getdoc(self.check)
        if docstring is None:  # `python -OO` drops docstrings, but the source still has them
            source = inspect.getsource(self.check)
            module = compile(source, self.name, "exec", ast.PyCF_ONLY_AST, optimize=0)
            docstring = ast.get_docstring(module.body[0]) or ""  # type: ignore[attr-defined]
        prose, *examples = re.split(r"\n(?:Failing|Fixed|Ledger):\n", docstring)
        summary, body = prose.split("\n\n", 1)
        failing, fixed, *ledger = (textwrap.dedent(text).strip() + "\n" for text in examples)
        return Manual(summary, body.strip(), failing, fixed, ledger[0] if ledger else None)


def _judged(breaches: Iterator[Breach], graph: Graph) -> Iterator[Breach]:
    """In a slice, work that is cut off is judged only for what is already certain."""
    if graph.live is None:
        return breaches
    edges = graph.ask(Slice)
    return (
        breach
        for breach in breaches
        if (breach.final and not edges.has_lost_its_scope(breach.step))
        or not edges.cuts_off([breach.step, *(step for step, _ in breach.related)])
    )


class Family:
    """The rules of one invariant."""

    def __init__(self, name: str, invariant: str) -> None:
        self.name = name
        self.invariant = invariant
        self.rules: list[Rule] = []

    def rule(
        self, kind: Kind, *, advice: str | None = None, clean_up: bool = False
    ) -> Callable[[Check], Rule]:
        """Makes a function a rule of this family, under the function's own name."""

        def register(check: Check) -> Rule:
            self.rules.append(Rule(check, self.name, kind, advice, clean_up))
            return self.rules[-1]

        return register


def near_miss(
    step: Step, winners: Winners, harm: str, role: str, related: Related, fix: str
) -> Breach:
    """The breach that these winners would have caused."""
    choices = " and ".join(
        f"{clip(b.name)}{' alone' if b.won else ''} won {clip(b.unit.name)}"
        for b in winners
        if b.unit
    )
    decision = winners[0].won or winners[0].own_loss
    return Breach(
        step=step,
        certain=False,  # so that harm which did happen is shown first
        message=f"had {choices}, {harm}",
        role=role,
        related=[*related, (decision, "it was decided otherwise here")],
        fix=fix,
    )
