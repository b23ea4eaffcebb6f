"""The part of `specaudit provoke` that runs inside the program: it injects, and it refuses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from specaudit.recorder import files, seam
from specaudit.recorder.faults.injector import Injector
from specaudit.recorder.faults.orders import ORDERS_VARIABLE, Orders, Started
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches


def install() -> None:
    """Follow the orders that the environment names, in a process that has begun to record."""
    orders = Orders.load(os.environ[ORDERS_VARIABLE])
    orders.note(Started(os.getpid()))
    seam.injector = Injector(orders, log.patches)
    files.watch(everywhere=True)


@contextmanager
def following(orders: Orders | None) -> Iterator[None]:
    """Have this process, which is recording, and its new children follow these orders, or none."""
    outer_injector, outer_orders = seam.injector, os.environ.pop(ORDERS_VARIABLE, None)
    try:
        with Patches() as patches:
            seam.injector = None if orders is None else Injector(orders, patches)
            if orders is not None:
                os.environ[ORDERS_VARIABLE] = orders.save()
                files.watch(everywhere=True)
            yield
    finally:
        seam.injector = outer_injector
        os.environ.pop(ORDERS_VARIABLE, None)
        if outer_orders is not None:
            os.environ[ORDERS_VARIABLE] = outer_orders
