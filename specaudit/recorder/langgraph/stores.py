"""Records what is written to a Store and read from it. Values are kept only as digests."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any
from weakref import finalize

from langgraph.store.base import BaseStore, GetOp, PutOp, SearchOp

from specaudit.recorder import actors
from specaudit.recorder.facts import ABSENT, StoreAccess
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches
from specaudit.redact import encodable, keyed_digest, redacted

# A store's methods call one another, and only the outermost call is the app's.
_in_store: ContextVar[BaseStore | None] = ContextVar("specaudit_in_store", default=None)


_names: dict[int, str] = {}  # of the in-memory stores that are alive, by `id`


def _search(prefix: Any, /, *, query: Any = None, limit: int = 10, **options: Any) -> SearchOp:
    return SearchOp(prefix, options.get("filter"), limit, options.get("offset", 0), query)


_OPERATIONS: dict[str, Any] = {
    "get": lambda namespace, key, **_: GetOp(namespace, key),
    "put": lambda namespace, key, value, *_, **__: PutOp(namespace, key, value),
    "delete": lambda namespace, key: PutOp(namespace, key, None),
    "search": _search,
}


def tap(patches: Patches, _: ModuleType) -> None:
    """Tap every kind of store, also those that are imported later."""
    taps = _StoreTaps()

    def tap_class(kind: type) -> None:
        for name, operation in _OPERATIONS.items():
            if name in vars(kind):
                patches.around(kind, name, partial(taps.one, operation))
            if f"a{name}" in vars(kind):
                patches.around(kind, f"a{name}", partial(taps.aone, operation))
        for name, batch in (("batch", taps.batch), ("abatch", taps.abatch)):
            if name in vars(kind):
                patches.around(kind, name, batch)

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


class _StoreTaps:
    def batch(self, original: Any, store: BaseStore, ops: Any) -> Any:
        with self._recorded(store, ops := list(ops)) as results:
            results += original(store, ops)
        return results

    async def abatch(self, original: Any, store: BaseStore, ops: Any) -> Any:
        # Some stores queue operations for a task of their own; those are recorded as they queue.
        if asyncio.current_task() is getattr(store, "_task", None):
            return await original(store, ops)
        with self._recorded(store, ops := list(ops)) as results:
            results += await original(store, ops)
        return results

    def one(self, make: Any, original: Any, store: BaseStore, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorded(store, self._operation(make, args, kwargs)) as results:
            results.append(original(store, *args, **kwargs))
        return results[0]

    async def aone(
        self, make: Any, original: Any, store: BaseStore, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._recorded(store, self._operation(make, args, kwargs)) as results:
            results.append(await original(store, *args, **kwargs))
        return results[0]

    def _operation(self, make: Any, args: Any, kwargs: Any) -> list[Any]:
        with log.guard("an operation on the Store"):
            return [make(*args, **kwargs)]
        return []

    @contextmanager
    def _recorded(self, store: BaseStore, ops: list[Any]) -> Iterator[list[Any]]:
        results: list[Any] = []
        if _in_store.get() is not None:
            yield results
            return
        with log.guard("a write to the Store"):
            if puts := [op for op in ops if isinstance(op, PutOp)]:
                items = [_item(op.namespace, op.key, op.value) for op in puts]
                self._write(store, StoreAccess(items=items, write=True))
        token = _in_store.set(store)
        try:
            yield results
        finally:
            with suppress(ValueError):  # a coroutine that is collected ends in another context
                _in_store.reset(token)
        with log.guard("a read of the Store"):
            for op, result in zip(ops, results, strict=False):
                if isinstance(op, GetOp | SearchOp):
                    self._write(store, _read(op, result))

    def _write(self, store: BaseStore, access: StoreAccess) -> None:
        actors.stamp(access)
        if any(kind.__name__ == "InMemoryStore" for kind in type(store).__mro__):
            if id(store) not in _names:
                _names[id(store)] = log.new_id()
                finalize(store, _names.pop, id(store))
            access.store = _names[id(store)]
        log.write(access)


def _read(op: GetOp | SearchOp, result: Any) -> StoreAccess:
    if isinstance(op, GetOp):
        return StoreAccess(items=[_item(op.namespace, op.key, result and result.value)])
    access = StoreAccess(items=[_item(found.namespace, found.key, found.value) for found in result])
    if not (op.filter or op.query or op.offset) and len(result) < op.limit:
        access.listed = list(map(encodable, op.namespace_prefix))
    return access


def _item(namespace: tuple[str, ...], key: object, value: Any) -> tuple[list[str], str, str]:
    version = ABSENT if value is None else keyed_digest(redacted(value))
    return [encodable(str(label)) for label in namespace], encodable(str(key)), version
