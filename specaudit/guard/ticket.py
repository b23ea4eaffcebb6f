"""What a caller holds for a call."""

from typing import Any

from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.guard.clerk import Order
from specaudit.guard.effects import FORGOTTEN
from specaudit.guard.errors import (
    SpeculationInvariantError,
)
from specaudit.guard.ledger import Answer


class Ticket:
    """A call that the guard has admitted: made already, or queued until its branch has won."""

    def __init__(self, order: Order | None, answer: Answer | None, result: Any = FORGOTTEN) -> None:
        self._order = order
        self._answer = answer
        self._result = result

    def __repr__(self) -> str:
        if (order := self._order) is None:
            return "<Ticket of a pure call>"
        fate = "sent" if not self.queued else "dropped" if is_lost_now(order.branch) else "queued"
        return f"<Ticket {order.slot.effect} ({order.slot.intent}), {fate}>"

    @property
    def queued(self) -> bool:
        """Whether it has yet to be sent."""
        return self._order is not None and self._find_answer(self._order) is None

    @property
    def result(self) -> Any:
        """What the effect's `send` returned."""
        if (order := self._order) is None or self._result is not FORGOTTEN:
            return self._result
        call, name = f"{order.slot.effect} ({order.slot.intent})", who(order.branch)
        if (answer := self._find_answer(order)) is None:
            if is_lost_now(order.branch):
                raise SpeculationInvariantError(f"{call} has no result: {name} lost with it queued")
            raise SpeculationInvariantError(
                f"{call} has no result yet: it is queued until {name} has won. A branch cannot "
                "wait for it; read the result after the merge, or give the effect a compensator "
                "so that it can go out at once"
            )
        self._result = answer.result
        if self._result is FORGOTTEN:
            raise SpeculationInvariantError(
                f"{call} had been done before, so it was not sent again, and its result is no "
                "longer kept"
            )
        return self._result

    def _find_answer(self, order: Order) -> Answer | None:
        if self._answer is None and not is_lost_now(order.branch) and not order.branch.in_doubt():
            dispatch = order.scope.ledger.standing(order.slot)
            if dispatch and not dispatch.undos and dispatch.opening.args == order.args:
                self._answer = dispatch.answers.get(order.slot.intent)
        return self._answer
