"""A program whose process is killed at a chosen step, and then run again to its end.

Its services keep their ledger in a file, so that it outlives the process.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from specaudit import EffectSpec, OwedError, SpeculationGuard
from specaudit.guard.state.stores import DirectoryStore
from specaudit.guard.storage.local import LocalStorage


def ledger(folder):
    path = folder / "ledger"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def open_guard(folder, step=lambda: None, sync=False):
    def send(request):
        step()
        if request.effect == "capture" or all(key != request.key for *_, key in ledger(folder)):
            what = request.undoes.result if request.effect == "release" else request.args["what"]
            with (folder / "ledger").open("a") as file:
                print(json.dumps([request.effect, what, request.key]), file=file)
        step()
        return request.args["what"]

    guard = SpeculationGuard(folder / "run.jsonl", folder / "state", sync=sync)
    release = EffectSpec("release", "idempotent", send)
    guard.register_effect(EffectSpec("hold", "compensable", send, compensator=release))
    guard.register_effect(EffectSpec("email", "deferred", send))
    guard.register_effect(EffectSpec("capture", "irreversible", send))
    return guard


def plan(branch):
    name = branch.name
    branch.call("hold", "room", {"what": "room"})
    branch.call("hold", f"seat {name}", {"what": f"seat {name}"})
    branch.write("config", f"{branch.read('config')}+{name}")
    branch.write(f"plans/{name}", name)
    with branch.fork("wording", ["short", "long"]) as inner:
        for option in inner:
            option.call("email", "notice", {"what": f"{option.name} notice from {name}"})
        inner["long"].delete("old")
        yield inner["short"]
    branch.defer("capture", "payment", {"what": f"payment by {name}"})


def run_to_the_end(folder, step=lambda: None, sync=False):
    def work(branch):
        for winner in plan(branch):
            guard.commit(winner)

    with open_guard(folder, step, sync) as guard:
        try:
            guard.recover()
        except OwedError as error:
            [debt] = error.debts
            assert (debt.action, debt.effect) == ("settle", "capture")
            guard.resolve(debt, happened=any(key == debt.key for *_, key in ledger(folder)))
            guard.recover()
        if not guard.winners("order"):
            guard.write("config", "base")
            with guard.fork("order", ["A", "B"]) as unit:
                for branch in unit:
                    work(branch)
                guard.write("old", "edited")
                guard.rollback_and_merge(unit["B"], rederive=work)


def watch_the_disk(journal):
    """Returns what cuts the power: the journal loses all that was not synced, and no other file."""
    synced = journal.stat().st_size if journal.exists() else 0

    def fsync(descriptor):
        nonlocal synced
        if os.path.samestat(status := os.fstat(descriptor), journal.stat()):
            synced = status.st_size

    os.fsync = fsync
    execute = LocalStorage.execute  # the vault's own waits would only take time
    LocalStorage.execute = lambda it, sql, *values: execute(it, sql.replace("FULL", "OFF"), *values)
    return lambda: journal.exists() and os.truncate(journal, synced)


def die_at(target, folder, power_cut):
    """Run, and be killed at that step: around each call, journal line, commit and file change."""
    counter = itertools.count(1)
    cut = watch_the_disk(folder / "run.jsonl") if power_cut else lambda: None

    def step():
        if next(counter) == target:
            cut()
            os.kill(os.getpid(), signal.SIGKILL)

    def between_steps(owner, name, when=lambda *_: True):
        original = getattr(owner, name)

        def stepped(*args, **options):
            counts = when(*args)
            result = original(*args, **options)
            if counts:
                step()
            return result

        setattr(owner, name, stepped)

    between_steps(LocalStorage, "_write")
    between_steps(LocalStorage, "keep")
    between_steps(LocalStorage, "_commit_vault", lambda storage: storage._db.in_transaction)
    between_steps(DirectoryStore, "put")
    between_steps(Path, "mkdir")
    between_steps(Path, "chmod")  # a file's replacement is then half written
    run_to_the_end(folder, step, power_cut)


def prepare(folder):
    (folder / "state").mkdir(parents=True)
    (folder / "state" / "old").write_text("old")


def killed(target, folder, power_cut):
    if (child := os.fork()) == 0:
        die_at(target, folder, power_cut)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


if __name__ == "__main__":
    power_cut = sys.argv[2] == "power cut"
    # Each step gets a folder. Its second run is killed too, in the midst of recovering.
    for target in itertools.count(1):
        prepare(folder := Path(sys.argv[1], str(target)))
        if not killed(target, folder, power_cut):
            break
        if target % 2:
            killed(4 + target // 2 % 25, folder, power_cut)
