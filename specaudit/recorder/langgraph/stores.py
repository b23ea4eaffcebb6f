"""Records what is written to a Store and read from it. Values are kept only as digests."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any
from weakref import finalize

from langgraph.store.base import BaseStore, GetOp, PutOp, SearchOp

from specaudit.recorder import actors
from specaudit.recorder.facts import ABSENT, StoreAccess
from specaudit.recorder.log import kept, log
from specaudit.recorder.patches import Patches
from specaudit.recorder.taps import on_import
from specaudit.redact import keyed_digest, redacted

# A store's methods call one another, and only the outermost call is the app's.
_in_store: ContextVar[bool] = ContextVar("specaudit_in_store", default=False)
_names: dict[int, str] = {}  # of the in-memory stores that are alive, by `id`

_OPERATIONS: dict[str, Any] = {  # what each method asks for, given its arguments
    "get": lambda namespace, key, **_: [GetOp(namespace, key)],
    "put": lambda namespace, key, value, *_, **__: [PutOp(namespace, key, value)],
    "delete": lambda namespace, key: [PutOp(namespace, key, None)],
    "search": lambda prefix, /, *, query=None, filter=None, limit=10, offset=0, **_: [
        SearchOp(prefix, filter, limit, offset, query)
    ],
}


@on_import("langgraph.store.base")
def _tap_stores(patches: Patches, _: ModuleType) -> None:
    """Tap every kind of store, also those that are imported later."""
    methods: dict[str, Any] = {"batch": _batch, "abatch": _abatch}
    for name, make in _OPERATIONS.items():
        methods |= {name: partial(_one, make), f"a{name}": partial(_aone, make)}

    def tap_class(kind: type) -> None:
        for name in methods.keys() & vars(kind):
            patches.around(kind, name, methods[name])

    def on_subclass(kind: type[BaseStore], /, **kwargs: Any) -> None:
        super(BaseStore, kind).__init_subclass__(**kwargs)
        with log.guard("a kind of Store"):
            tap_class(kind)

    for kind in set(_descendants(BaseStore)):
        tap_class(kind)
    patches.put(BaseStore, "__init_subclass__", classmethod(on_subclass))


def _descendants(kind: type[object]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _batch(original: Any, store: BaseStore, ops: Any) -> Any:
    with _recorded(store, list, ops := list(ops)) as results:
        results += original(store, ops)
    return results


async def _abatch(original: Any, store: BaseStore, ops: Any) -> Any:
    # Some stores queue operations for a task of their own; those are recorded as they queue.
    if asyncio.current_task() is getattr(store, "_task", None):
        return await original(store, ops)
    with _recorded(store, list, ops := list(ops)) as results:
        results += await original(store, ops)
    return results


def _one(make: Any, original: Any, store: BaseStore, /, *args: Any, **kwargs: Any) -> Any:
    with _recorded(store, make, *args, **kwargs) as results:
        results.append(original(store, *args, **kwargs))
    return results[0]


async def _aone(make: Any, original: Any, store: BaseStore, /, *args: Any, **kwargs: Any) -> Any:
    with _recorded(store, make, *args, **kwargs) as results:
        results.append(await original(store, *args, **kwargs))
    return results[0]


@contextmanager
def _recorded(store: BaseStore, make: Any, /, *args: Any, **kwargs: Any) -> Iterator[list[Any]]:
    """Record the operations that `make` finds in a call. The block adds a result for each."""
    ops: list[Any] = []
    results: list[Any] = []
    if _in_store.get():
        yield results
        return
    with log.guard("an operation on the Store"):
        ops = make(*args, **kwargs)
        if puts := [_item(op.namespace, op.key, op.value) for op in ops if isinstance(op, PutOp)]:
            _write(store, StoreAccess(items=puts, write=True))
    _in_store.set(True)
    try:
        yield results
    finally:
        _in_store.set(False)
    with log.guard("a read of the Store"):
        for op, result in zip(ops, results, strict=False):
            if isinstance(op, GetOp | SearchOp):
                _write(store, _read(op, result))


def _write(store: BaseStore, access: StoreAccess) -> None:
    if any(kind.__name__ == "InMemoryStore" for kind in type(store).__mro__):
        if id(store) not in _names:
            _names[id(store)] = log.new_id()
            finalize(store, _names.pop, id(store))
        access.store = _names[id(store)]
    log.write(actors.stamp(access))


def _read(op: GetOp | SearchOp, result: Any) -> StoreAccess:
    if isinstance(op, GetOp):
        return StoreAccess(items=[_item(op.namespace, op.key, result and result.value)])
    access = StoreAccess(items=[_item(found.namespace, found.key, found.value) for found in result])
    if not (op.filter or op.query or op.offset) and len(result) < op.limit:
        access.listed = list(map(kept, op.namespace_prefix))
    return access


def _item(namespace: tuple[str, ...], key: object, value: Any) -> tuple[list[str], str, str]:
    version = ABSENT if value is None else keyed_digest(redacted(value))
    return list(map(kept, namespace)), kept(key), version
