"""Store operations as reads and writes of resources."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from specaudit.adapters.common.transcript import Access, Branch, Place
from specaudit.recorder.facts import ABSENT, StoreAccess

Operation = tuple[StoreAccess, Place, Branch | None]


def accesses(operations: Iterable[Operation]) -> Iterator[Access]:
    """A search reads the items that it returned, and not those that its filter passed over."""
    names: dict[str | None, str] = {}
    # Under each prefix, the items that a loser deleted and whose absence nobody has seen yet.
    deleted: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for fact, place, actor in operations:
        store = names.setdefault(fact.store, f"store-{len(names) + 1}" if names else "store")
        is_lost = actor is not None and actor.lost
        for namespace, key, version in fact.items:
            resource = _resource(store, *namespace, key)
            yield Access(place, actor, fact.write, resource, version)
            for depth in range(len(namespace) + 1) if fact.write else ():
                under = deleted[_resource(store, *namespace[:depth])]
                if version == ABSENT and is_lost:
                    under[resource] = None
                else:
                    under.pop(resource, None)
        if fact.listed is not None and not is_lost:
            for resource in deleted.pop(_resource(store, *fact.listed), ()):
                yield Access(place, actor, False, resource, ABSENT)


def _resource(*parts: str) -> str:
    # A slash in a key must not make it another item's name, nor a folder's.
    return "/".join(part.replace("%", "%25").replace("/", "%2F") or "%" for part in parts)
