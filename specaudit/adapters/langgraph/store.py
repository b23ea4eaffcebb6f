"""Store operations as reads and writes of resources."""

from collections import defaultdict
from collections.abc import Iterator

from specaudit.adapters.trail import Access, Branch, Place
from specaudit.recorder.facts import ABSENT, StoreAccess


class StoreLog:
    """A search reads the items that it returned, and not those that its filter passed over."""

    def __init__(self) -> None:
        self._names: dict[str | None, str] = {}
        self._deleted: defaultdict[str, dict[str, None]] = defaultdict(dict)  # under each prefix

    def accesses(self, fact: StoreAccess, place: Place, actor: Branch | None) -> Iterator[Access]:
        """What an operation read or wrote."""
        fresh_name = f"store-{len(self._names) + 1}" if self._names else "store"
        store = self._names.setdefault(fact.store, fresh_name)
        for namespace, key, version in fact.items:
            resource = _resource(store, *namespace, key)
            yield Access(place, actor, fact.write, resource, version)
            for depth in range(len(namespace) + 1) if fact.write else ():
                deleted = self._deleted[_resource(store, *namespace[:depth])]
                if version == ABSENT:
                    deleted[resource] = None
                else:
                    deleted.pop(resource, None)
        if fact.listed is not None:  # a full listing also shows what is gone
            for resource in self._deleted[_resource(store, *fact.listed)]:
                yield Access(place, actor, False, resource, ABSENT)


def _resource(*parts: str) -> str:
    # A slash in a key must not make it another item's name, nor a folder's.
    return "/".join(part.replace("%", "%25").replace("/", "%2F") or "%" for part in parts)
