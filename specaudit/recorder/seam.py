"""How the taps ask `provoke` for a fault. Under a plain recording there is no injector."""

import errno
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Literal

from msgspec import Struct

from specaudit.recorder import source
from specaudit.recorder.facts import Fact

REFUSAL = "refused by specaudit provoke"
Kind = Literal["refuse", "unavailable", "timeout", "reset", "gateway", "slow"]
Errors = Mapping[str, Callable[[], BaseException]]  # a client's own, by the kind of fault
PLAIN_ERRORS: Errors = {  # of a socket, and of a tool or node
    "refuse": partial(ConnectionRefusedError, errno.ECONNREFUSED, REFUSAL),
    "timeout": partial(TimeoutError, "timed out"),
    "reset": partial(ConnectionResetError, errno.ECONNRESET, "Connection reset by peer"),
}
_SYNC_CLIENTS = frozenset({"http.client", "urllib3.connection", "smtplib"})


class Fault(Struct):
    """What is to happen to a request, tool call, try, child or connection.

    `refuse` and `unavailable` come in place of the act. The others come after it: `timeout`,
    `reset` and `gateway` (a 504) in place of its reply, and `slow` before that.
    """

    kind: Kind
    seconds: float = 0
    # Called when the true reply has been recorded. What it returns takes this fault's place.
    then: "Callable[[], Fault | None] | None" = None
    status: int = 503  # with which an HTTP service is `unavailable`

    @property
    def comes_first(self) -> bool:
        return self.kind in ("refuse", "unavailable")

    def strike(self, errors: Errors) -> float:
        """After the act: raise the client's own error, or return how long to hold the reply."""
        fault = (self.then() if self.then else self) or Fault("slow")
        self.kind = fault.kind
        if fault.kind in errors:
            raise errors[fault.kind]()
        return fault.seconds


injector: Callable[[Fact], Fault | None] | None = None
in_client: ContextVar[bool] = ContextVar("specaudit_in_client", default=False)


def offer(fact: Fact) -> Fault | None:
    """Ask the injector, if there is one, what is to happen."""
    return injector(fact) if injector else None


def is_tapped() -> bool:
    """Whether the running code works for a client whose requests are recorded."""
    return in_client.get() or source.is_called_by(_SYNC_CLIENTS)
