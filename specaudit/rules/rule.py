"""What a rule is, and what it yields."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from specaudit.graph.dependencies import (
    Dependency,
)
from specaudit.graph.model import Graph, Step

Kind = Literal["harm", "hazard"]


class Breach(Struct, kw_only=True):
    """One breach of a rule, as a short proof over steps of the graph."""

    step: Step
    message: str
    role: str  # what that step did, as a label beside its line
    fix: str
    related: list[tuple[Step | None, str]] = []  # a step of None is left out
    certain: bool = True
    kind: Kind | None = None  # where it is not the rule's own
    effect: str | None = None  # where the step does not say
    group: object = None  # breaches of one group are shown together; by default, one intent's
    rederive: list[Dependency] | None = None
    rederive_complete: bool = True


Check = Callable[[Graph], Iterator[Breach]]


class Manual(NamedTuple):
    summary: str
    body: str
    failing: str
    fixed: str


class Rule(NamedTuple):
    name: str
    family: str
    kind: Kind
    check: Check

    @property
    def manual(self) -> Manual:
        """From the docstring: a summary line, prose, then journals under Failing: and Fixed:."""
        prose, failing, fixed = re.split(
            r"\n(?:Failing|Fixed):\n", inspect.getdoc(self.check) or ""
        )
        summary, body = prose.split("\n\n", 1)
        journals = (textwrap.dedent(journal).strip() + "\n" for journal in (failing, fixed))
        return Manual(summary, body.strip(), *journals)


class Family:
    """The rules of one invariant."""

    def __init__(self, name: str, invariant: str) -> None:
        self.name = name
        self.invariant = invariant
        self.rules: list[Rule] = []

    def rule(self, kind: Kind) -> Callable[[Check], Check]:
        """Makes a function a rule of this family, under the function's own name."""

        def register(check: Check) -> Check:
            self.rules.append(Rule(check.__name__.replace("_", "-"), self.name, kind, check))
            return check

        return register
