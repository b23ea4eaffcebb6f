"""What ended up wrong, judged from the ledger and the store. The journal plays no part."""

from collections import Counter
from typing import NamedTuple


class Harm(NamedTuple):
    kind: str
    subject: object  # a call, a revision, or a reader and the edit that it saw


def ledger_harms(ledger, survivors):
    """Each call that a survivor wanted must stand once, and no other at all."""
    wanted = dict.fromkeys(call for branch in survivors for call in branch.wanted)
    standing = Counter(entry.call for entry in ledger if not entry.times_undone)
    yield from (Harm("missing", call) for call in wanted if not standing[call])
    yield from (Harm("duplicated", call) for call in wanted if standing[call] > 1)
    yield from (Harm("unwanted", call) for call in standing if call not in wanted)
    yield from (Harm("undone twice", entry.call) for entry in ledger if entry.times_undone > 1)


def store_harms(store):
    """The files must hold the survivors' edits and no others, and no survivor saw another."""
    present = [edit for revision in store.files.values() for edit in revision.edits]
    yield from (Harm("leaked edit", edit) for edit in present if not edit.writer.survives)
    for edit in store.revisions:
        if edit.writer and edit.writer.survives and edit not in present:
            yield Harm("lost edit", edit)
    for reader, revision in store.seen:
        for edit in revision.edits:
            if reader.survives and not edit.writer.survives:
                yield Harm("tainted survivor", (reader, edit))
