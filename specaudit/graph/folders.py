"""A tree over resource names, so that work on a folder costs no more than what is under it."""

from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Folders(Generic[Item]):
    """A list of items for each folder."""

    __slots__ = ("_children", "items")

    def __init__(self) -> None:
        self._children: dict[str, Folders[Item]] = {}
        self.items: list[Item] = []

    def at(self, folder: str) -> "Folders[Item]":
        """The node of a name that ends in `/`."""
        *_, node = self.above(folder, create=True)
        return node

    def above(self, name: str, *, create: bool = False) -> "Iterator[Folders[Item]]":
        """The nodes of the folders that a name lies under, outermost first."""
        node = self
        for part in name.split("/")[:-1]:
            if part not in node._children:
                if not create:
                    return
                node._children[part] = Folders()
            node = node._children[part]
            yield node
