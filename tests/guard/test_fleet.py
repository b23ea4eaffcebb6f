"""Four worker processes share a journal, while they are killed and paused and storage restarts.

Each order goes to two of them. The service is flaky, saves its errors, and keeps the ledger that
the run is judged by. Set GUARD_ORDERS for another number of orders.
"""

import json
import multiprocessing
import os
import random
import signal
import socket
import socketserver
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

from specaudit import (
    AlreadyMergedError,
    EffectSpec,
    JournalError,
    NotAppliedError,
    OutcomeUnknownError,
    OwedError,
    SpeculationGuard,
    SpeculationInvariantError,
    TakenOverError,
)
from tests.support import found

pytestmark = pytest.mark.slow
ORDERS = int(os.environ.get("GUARD_ORDERS", "2000"))
WORKERS, LEASE = 4, 0.6


class Service(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock, self.random = threading.Lock(), random.Random(1)
        self.flaky = True
        self.saved, self.fences, self.late = {}, set(), []
        self.ledger = []  # of (key, what), for all that was ever done
        self.told = {}  # by order: the winners that workers reported
        self.events = Counter()

    def answer(self, request):
        if "told" in request:
            self.told.setdefault(request["order"], []).append(request["told"])
            return "ok"
        if "event" in request:
            self.events[request["event"]] += 1
            return "ok"
        if "released" in request:
            return "yes" if request["released"] in self.fences else "no"
        faults = ["refused", "lost", "unanswered", "late"]
        fault = self.random.choice(faults) if self.flaky and self.random.random() < 0.2 else None
        self.events[f"calls {fault or 'answered'}"] += 1
        if self.late and self.random.random() < 0.05:
            self.apply(self.late.pop(0))
        if fault == "refused" and request["key"] not in self.saved:
            self.saved[request["key"]] = "refused"
        elif fault == "late" and request["effect"] != "capture":
            self.late.append(request)
        elif fault not in ("lost", "late"):
            reply = self.apply(request)
            return "timeout" if fault == "unanswered" else reply
        return "refused" if fault == "refused" else "timeout"

    def apply(self, request):
        key = request["key"]
        if request["effect"] == "capture" or key not in self.saved:
            self.saved[key] = "ok"
            if request["effect"] == "release":
                self.fences.add(request["undoes"])
            else:
                self.ledger.append((key, request["what"]))
        return self.saved[key]

    def standing(self):
        return Counter(what for key, what in self.ledger if key not in self.fences)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            for line in self.rfile:
                with self.server.lock:
                    reply = self.server.answer(json.loads(line))
                self.wfile.write(f"{reply}\n".encode())


class Worker:
    def __init__(self, journal, address, before_call=lambda: None):
        self.stream = socket.create_connection(address).makefile("rwb", buffering=0)
        self.before_call = before_call
        self.guard = SpeculationGuard(journal, backoff=0, sync=False, lease=LEASE)
        release = EffectSpec("release", "idempotent", self.send, fenced=True)
        self.guard.register_effect(
            EffectSpec("hold", "compensable", self.send, compensator=release)
        )
        self.guard.register_effect(EffectSpec("notify", "idempotent", self.send))
        self.guard.register_effect(EffectSpec("email", "deferred", self.send))
        self.guard.register_effect(EffectSpec("capture", "irreversible", self.send))

    def ask(self, **request):
        self.stream.write(json.dumps(request).encode() + b"\n")
        return self.stream.read(64).decode().strip()

    def send(self, request):
        self.before_call()
        undoes = request.undoes.key if request.effect == "release" else None
        reply = self.ask(effect=request.effect, key=request.key, what=request.args, undoes=undoes)
        if reply != "ok":
            raise NotAppliedError if reply == "refused" else TimeoutError

    def recover(self):
        with suppress(OwedError):
            self.guard.recover()

    def run(self, order):
        """Returns the winner."""
        try:
            with self.guard.fork(order, ["A", "B"], wanted_by_all=["notify"], wait=600) as unit:
                for branch in unit:
                    insist(branch, "notify", "begun", f"{order} notice")
                    insist(branch, "hold", "room", f"{order} room")
                    insist(branch, "hold", branch.name, f"{order} seat {branch.name}")
                    branch.call("email", "receipt", f"{order} email {branch.name}")
                    if order.endswith("0"):
                        branch.defer("capture", "payment", f"{order} payment {branch.name}")
                winner = unit[random.choice("AB")]  # so two runs of one order need not agree
                with suppress(OwedError):
                    self.guard.commit(winner)
                return winner.name
        except AlreadyMergedError as error:
            return error.winners[0]
        except OwedError as error:  # an earlier run's release is stuck, and in the way of a hold
            for debt in error.debts:
                if (debt.action, debt.effect) == ("undo", "hold"):
                    with suppress(SpeculationInvariantError):  # another worker has it
                        self.guard.resolve(debt, happened=self.ask(released=debt.key) == "yes")
            raise


def insist(branch, *call):
    """Ask again after a refusal, and count on a call whose outcome is unknown."""
    while True:
        with suppress(NotAppliedError):
            with suppress(OutcomeUnknownError):
                branch.call(*call)
            return


def serve(number, journal, address, progress, pause):
    def before_call():
        if pause[number]:  # after the call is in the journal, and before it is sent
            pause[number] = False
            os.kill(os.getpid(), signal.SIGSTOP)

    worker, recover_at = None, 0
    while progress[number] < ORDERS:
        order = progress[number]
        try:
            if order >= recover_at:
                worker = worker or Worker(journal, address, before_call)
                worker.recover()
                recover_at = order + 250
            if number in (order % WORKERS, (order + 1) % WORKERS):
                worker.ask(order=f"order-{order}", told=worker.run(f"order-{order}"))
            progress[number] += 1  # until now, the order would be delivered again
        except (TakenOverError, JournalError, OwedError) as error:
            if worker:
                worker.ask(event=type(error).__name__)
            time.sleep(0.02)


class Fleet:
    def __init__(self, journal, service):
        self.journal, self.service = journal, service
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([__name__, "specaudit.guard.api", "psycopg"])
        self.progress = self.context.RawArray("i", WORKERS)
        self.pause = self.context.RawArray("b", WORKERS)
        self.workers, self.paused_at = {}, {}

    def run(self, restart_storage):
        chance = random.Random(2)
        mishaps = ["kill"] * 36 + ["pause"] * 4 + ["pause before a call"] * 6 + ["restart"] * 2
        chance.shuffle(mishaps)
        try:
            for number in range(WORKERS):
                self.start(number)
            for count, mishap in enumerate(mishaps, 1):
                self.wait_for(ORDERS * count // 50)
                self.service.events[mishap] += 1
                if mishap == "restart":
                    restart_storage(lambda: self.kill(*self.workers))
                else:  # the workers in front are running orders, and the others finding them done
                    ahead = max(self.workers, key=lambda n: self.progress[n] + chance.random() * 20)
                    self.kill(ahead) if mishap == "kill" else self.stop(ahead, mishap == "pause")
            self.wait_for(ORDERS + 1)
        finally:
            for worker in self.workers.values():
                worker.kill()

    def start(self, number):
        arguments = number, self.journal, self.service.server_address, self.progress, self.pause
        self.workers[number] = self.context.Process(target=serve, args=arguments)
        self.workers[number].start()

    def kill(self, *numbers):
        for number in numbers:
            self.workers[number].kill()
        for number in numbers:
            self.workers[number].join()
            assert self.workers[number].exitcode in (0, -signal.SIGKILL)
            self.start(number)

    def stop(self, number, at_once):
        self.paused_at[number] = time.monotonic()
        if at_once:
            self.signal(number, signal.SIGSTOP)
        else:
            self.pause[number] = True

    def signal(self, number, which):
        if self.workers[number].is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.workers[number].pid, which)

    def wait_for(self, order):
        """Until some worker has reached that order, or all have ended."""
        running = True
        while running and max(self.progress) < order:
            time.sleep(0.02)
            running = any(worker.is_alive() for worker in self.workers.values())
            for number, worker in self.workers.items():
                assert not worker.exitcode
                if self.pause[number]:
                    self.paused_at[number] = time.monotonic()
                elif time.monotonic() > self.paused_at.get(number, 0) + 2 * LEASE:
                    self.signal(number, signal.SIGCONT)


def test_each_winners_effects_stand_once_and_no_losers_do(journal, request):
    def restart_storage(kill_all):
        if journal.startswith("postgresql"):
            request.getfixturevalue("postgres").crash()
            request.getfixturevalue("postgres").start()
        else:
            kill_all()  # SQLite has no server: it restarts when its last user has gone

    with Service() as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        Fleet(journal, service).run(restart_storage)
        service.flaky = False
        while service.late:
            service.apply(service.late.pop())
        last = Worker(journal, service.server_address)
        with last.guard as guard:
            for _ in range(3):
                last.recover()
                for debt in guard.owed():  # as a person would, ask the service
                    service.events[f"resolved {debt.effect}"] += 1
                    applied = service.saved.get(debt.key) == "ok"
                    undone = debt.key in service.fences
                    guard.resolve(debt, happened=undone if debt.action == "undo" else applied)
            assert guard.owed() == []
            winners = {f"order-{n}": guard.winners(f"order-{n}") for n in range(ORDERS)}
        service.shutdown()

    print(dict(sorted(service.events.items())))
    expected = Counter()
    for order, [winner] in winners.items():
        assert len(service.told[order]) >= 2
        assert set(service.told[order]) == {winner}
        kinds = ["seat", "email"] + ["payment"] * order.endswith("0")
        own = [f"{order} {kind} {winner}" for kind in kinds]
        expected.update([f"{order} notice", f"{order} room", *own])
    assert (service.standing() - expected, expected - service.standing()) == ({}, {})
    assert found(journal) == []
    assert service.events["TakenOverError"]
