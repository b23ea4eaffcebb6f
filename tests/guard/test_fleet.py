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
    EffectSpec,
    JournalError,
    NotAppliedError,
    OutcomeUnknownError,
    OwedError,
    SpeculationGuard,
)
from specaudit.guard.errors import AlreadyMergedError, TakenOverError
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
                    branch.defer("capture", "payment", f"{order} payment {branch.name}")
                winner = unit[random.choice("AB")]  # so two runs of one order need not agree
                with suppress(OwedError):
                    self.guard.commit(winner)
                return winner.name
        except AlreadyMergedError as error:
            return error.winners[0]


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

    worker = None
    while progress[number] < ORDERS:
        order = progress[number]
        try:
            if worker is None or order % 250 == 0:
                worker = worker or Worker(journal, address, before_call)
                worker.recover()
            if number in (order % WORKERS, (order + 1) % WORKERS):
                worker.ask(order=f"order-{order}", told=worker.run(f"order-{order}"))
            progress[number] += 1  # until now, the order would be delivered again
        except (TakenOverError, JournalError) as error:
            if worker:
                worker.ask(event=type(error).__name__)
            time.sleep(0.02)


def run_fleet(journal, service, restart_storage):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "psycopg"])
    progress, pause = context.RawArray("i", WORKERS), context.RawArray("b", WORKERS)
    chance, workers, paused = random.Random(2), {}, {}

    def start(number):
        arguments = number, journal, service.server_address, progress, pause
        workers[number] = context.Process(target=serve, args=arguments)
        workers[number].start()

    def kill(*numbers):
        for number in numbers:
            workers[number].kill()
        for number in numbers:
            workers[number].join()
            assert workers[number].exitcode in (0, -signal.SIGKILL)
            start(number)

    mishaps = ["kill"] * 36 + ["pause"] * 4 + ["pause before a call"] * 6 + ["restart"] * 2
    chance.shuffle(mishaps)
    due = [(ORDERS * (n + 1) // 50, mishap) for n, mishap in enumerate(mishaps)]
    try:
        for number in range(WORKERS):
            start(number)
        while any(worker.is_alive() for worker in workers.values()):
            assert not any(worker.exitcode for worker in workers.values())
            time.sleep(0.02)
            for number, worker in workers.items():
                if pause[number]:
                    paused[number] = time.monotonic()
                if worker.is_alive() and time.monotonic() > paused.get(number, 0) + 2 * LEASE:
                    with suppress(ProcessLookupError):
                        os.kill(worker.pid, signal.SIGCONT)
            if due and max(progress) >= due[0][0]:
                mishap = due.pop(0)[1]
                number = max(workers, key=lambda n: progress[n] + chance.random() * 20)
                service.events[mishap] += 1
                if mishap == "kill":
                    kill(number)
                elif mishap == "restart":
                    restart_storage(lambda: kill(*workers))
                elif workers[number].is_alive():
                    paused[number] = time.monotonic()
                    if mishap == "pause":
                        os.kill(workers[number].pid, signal.SIGSTOP)
                    else:
                        pause[number] = True
        assert [worker.exitcode for worker in workers.values()] == [0] * WORKERS
    finally:
        for worker in workers.values():
            worker.kill()


def test_each_winners_effects_stand_once_and_no_losers_do(journal, request):
    def restart_storage(kill_all):
        if journal.startswith("postgresql"):
            request.getfixturevalue("postgres").crash()
            request.getfixturevalue("postgres").start()
        else:
            kill_all()  # SQLite has no server: it restarts when its last user has gone

    with Service() as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        run_fleet(journal, service, restart_storage)
        service.flaky = False
        while service.late:
            service.apply(service.late.pop())
        last = Worker(journal, service.server_address)
        with last.guard as guard:
            for _ in range(3):
                last.recover()
                for debt in guard.owed():  # as a person would, ask the service
                    service.events[f"resolved {debt.effect}"] += 1
                    guard.resolve(debt, happened=service.saved.get(debt.key) == "ok")
            assert guard.owed() == []
            winners = {f"order-{n}": guard.winners(f"order-{n}") for n in range(ORDERS)}
        service.shutdown()

    print(dict(sorted(service.events.items())))
    expected = Counter()
    for order, [winner] in winners.items():
        assert len(service.told[order]) >= 2
        assert set(service.told[order]) == {winner}
        own = [f"{order} {what} {winner}" for what in ("seat", "email", "payment")]
        expected.update([f"{order} notice", f"{order} room", *own])
    assert (service.standing() - expected, expected - service.standing()) == ({}, {})
    assert found(journal) == []
    assert service.events["TakenOverError"]
