"""The part of `specaudit provoke` that runs inside the program: it injects, and it refuses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from specaudit.recorder import files, seam
from specaudit.recorder.faults.injector import Injector
from specaudit.recorder.faults.orders import ORDERS_VARIABLE, Orders, Started
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches


def install() -> None:
    """Follow the orders that the environment names, in a process that has begun to record."""
    with open(os.environ[ORDERS_VARIABLE], "rb") as stream:
        orders = msgspec.json.decode(stream.read(), type=Orders)
    orders.note(Started(os.getpid()))
    log.patches.put(seam, "injector", Injector(orders, log.patches))
    files.watch(everywhere=True)


@contextmanager
def following(orders: Orders) -> Iterator[Injector]:
    """Have this process, which is recording, and its new children follow these orders."""
    outer_injector, outer_orders = seam.injector, os.environ.get(ORDERS_VARIABLE)
    os.environ[ORDERS_VARIABLE] = orders.save()
    files.watch(everywhere=True)
    try:
        with Patches() as patches:
            seam.injector = injector = Injector(orders, patches)
            yield injector
    finally:
        seam.injector = outer_injector
        os.environ.pop(ORDERS_VARIABLE, None)
        if outer_orders is not None:
            os.environ[ORDERS_VARIABLE] = outer_orders
