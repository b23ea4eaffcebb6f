"""Whether a request asks again for an item of an earlier batch, alone or in another batch."""

import re
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache

from specaudit.recorder import updates, words
from specaudit.recorder.facts import MOST_FIELDS, Request
from specaudit.recorder.meaning import effect_of
from specaudit.redact import DIGEST

_Fields = dict[str, str]

# `messages.0.to` in JSON, and `messages[0][to]` in a form
_IN_A_LIST = re.compile(r"(|.*?[.\[])(\d+)(?:[.\]\[]+(.*))?")
_NO_PART_OF_A_ROUTE = words.BATCHING | {"create", "send"}
_NUMBERING = frozenset({"id", "index", "seq", "position", "row", "line"})  # afresh in each batch
_ABOUT_A_BATCH = words.BATCHING | words.COUNTING | words.STAMPING | {"count", "size", "total"}


def route_of(request: Request) -> Hashable:
    """Equal for a route and its form for batches, as for `/emails` and `/emails/batch`."""
    return request.method, request.host, request.port, _stems(effect_of(request))


@lru_cache(maxsize=1024)
def _stems(effect: str) -> tuple[str, ...]:
    said = words.words(effect)
    return tuple(word.removesuffix("s") for word in said if word not in _NO_PART_OF_A_ROUTE)


class Batch:
    """A request as the items of its largest list, and the fields around them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        lists: defaultdict[str, defaultdict[str, _Fields]] = defaultdict(lambda: defaultdict(dict))
        owners = {}
        for name, value in request.fields.items():
            if found := _IN_A_LIST.fullmatch(name):
                owners[name] = found[1]
                lists[found[1]][found[2]][found[3] or ""] = value
        self._name = max(lists, key=lambda n: sum(map(len, lists[n].values())), default=None)
        self._items = list(lists[self._name].values()) if self._name is not None else []
        self._around = {
            name: value
            for name, value in request.fields.items()
            if name not in owners or owners[name] != self._name
            if not words.says(name, _ABOUT_A_BATCH)
        }
        if request.protocol == "aws":
            for item in self._items:
                item.pop("Id", None)  # it only ties an entry to its result
        if len(request.fields) >= MOST_FIELDS:
            self._items = _told_apart(self._items)

    def __bool__(self) -> bool:
        return any(self._items)

    @property
    def is_named_so(self) -> bool:
        """Whether its route says that each item is an act of its own."""
        return words.says(effect_of(self.request), words.BATCHING)

    def has_item_in(self, later: Request) -> bool:
        """Whether a request to a like route repeats one of its items, with nothing to stop that."""
        earlier, other = self.request, Batch(later)
        if _may_share_a_key(earlier, later) or not set(earlier.path_ids) <= set(later.path_ids):
            return False
        if other._name == self._name and effect_of(later) == effect_of(earlier):
            return other._around == self._around and any(
                item in other._items for item in self._items if item
            )
        if updates.only_sets(later):
            return False
        values = {value.lstrip("~@") for value in (*later.fields.values(), *later.path_ids)}
        return all(later.fields.get(n, v) == v for n, v in self._around.items()) and any(
            _is_sent_alone(item, later, values) for item in self._items
        )


def _told_apart(items: list[_Fields]) -> list[_Fields]:
    """Of a batch whose record lacks some fields, the items that the rest are enough to identify."""
    whole = max(map(len, items), default=0)
    items = [item for item in items if len(item) == whole]
    contents = [
        {n: v for n, v in item.items() if v.startswith("@") or not words.says(n, _NUMBERING)}
        for item in items
    ]
    pairs = zip(items, contents, strict=True)
    return [item for item, content in pairs if len(items) > 1 and contents.count(content) == 1]


def _is_sent_alone(item: _Fields, later: Request, values: set[str]) -> bool:
    """An item's field may have another name by itself, or stand in the path."""
    return bool(item) and all(
        later.fields[name] == value if name in later.fields else value.lstrip("~@") in values
        for name, value in item.items()
    )


def _may_share_a_key(batch: Request, later: Request) -> bool:
    """The keys of a batch's items are recorded in one text, or as its digest if that is long."""
    if batch.key is None or later.key is None:
        return False
    keys = set(batch.key.split(","))
    return bool(DIGEST.fullmatch(batch.key)) or not keys.isdisjoint(later.key.split(","))
