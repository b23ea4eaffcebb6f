"""What the recorder adds to a request and to a start, and whether its memory grows.

Run it with `python -m benchmarks.recorder`. It needs the `test` extra. Times are this process's
CPU time; the service runs in another.
"""

import asyncio
import gc
import http.client
import itertools
import json
import subprocess
import tempfile
import time
import tracemalloc
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import aiohttp
import httpx
import requests

import specaudit
from benchmarks.measure import PYTHON, SPECAUDIT, side_by_side, table

_SERVICE = """
from tests.recorder.services import serving
with serving() as server:
    print(server.url, flush=True)
    input()
"""
_NUMBERS = itertools.count(1000)


def new_order():
    """A body and headers. No two are alike, or the recorder's caches would flatter it."""
    order = f"o-{next(_NUMBERS)}"
    body = json.dumps({"order": order, "cents": 500, "currency": "usd"}).encode()
    return body, {"Content-Type": "application/json", "Idempotency-Key": f"pay:{order}"}


# Each yields a function that posts once, on a connection that is kept open.
@asynccontextmanager
async def _requests(url):
    async def post(body, headers):
        session.post(url, data=body, headers=headers).json()

    with requests.Session() as session:
        yield post


@asynccontextmanager
async def _httpx(url):
    async def post(body, headers):
        client.post(url, content=body, headers=headers).json()

    with httpx.Client() as client:
        yield post


@asynccontextmanager
async def _async_httpx(url):
    async def post(body, headers):
        (await client.post(url, content=body, headers=headers)).json()

    async with httpx.AsyncClient() as client:
        yield post


@asynccontextmanager
async def _aiohttp(url):
    async def post(body, headers):
        async with session.post(url, data=body, headers=headers) as reply:
            await reply.json()

    async with aiohttp.ClientSession() as session:
        yield post


@asynccontextmanager
async def _http_client(url):
    async def post(body, headers):
        connection.request("POST", "/v1/charges", body, headers)
        json.load(connection.getresponse())

    connection = http.client.HTTPConnection(url.split("/")[2])
    yield post
    connection.close()


CLIENTS = {
    "requests": _requests,
    "httpx": _httpx,
    "httpx, async": _async_httpx,
    "aiohttp": _aiohttp,
    "http.client": _http_client,
}


async def _plainly(post, order):
    await post(*order)


async def _in_a_try(post, order):
    """The recorder follows this block, to see whether it comes to its handler."""
    try:
        await post(*order)
    except ValueError:
        return


async def request_costs(url, record, calls=200, rounds=15):
    """Rows of the microseconds for one POST. Bare and recorded rounds take turns."""
    rows = []
    for name, client in CLIENTS.items():
        costs = {(False, _plainly): [], (True, _plainly): [], (True, _in_a_try): []}
        async with client(url) as post:
            for _ in range(rounds):
                for (is_recorded, send), samples in costs.items():
                    with specaudit.record(record) if is_recorded else nullcontext():
                        orders = [new_order() for _ in range(calls)]
                        started = time.process_time()
                        for order in orders:
                            await send(post, order)
                        samples.append((time.process_time() - started) / calls * 1e6)
        bare, plain, in_a_try = map(min, costs.values())
        added = plain - bare
        rows.append(
            (name, f"{bare:.0f}", f"{added:.0f}", f"{added / bare:.0%}", f"{in_a_try - bare:.0f}")
        )
    return rows


async def memory(url, record, sizes=(2_000, 20_000)):
    """Rows of what is still allocated after so many requests, each in a task of its own."""
    rows, done = [], 0
    with specaudit.record(record):
        async with _aiohttp(url) as post:
            tracemalloc.start()
            for size in sizes:
                for _ in range(size - done):
                    await asyncio.create_task(post(*new_order()))
                done = size
                gc.collect()
                held, written = tracemalloc.get_traced_memory()[0], record.stat().st_size
                rows.append((f"{size:,}", f"{held / 1e3:.0f}", f"{written / size:.0f}"))
            tracemalloc.stop()
    return rows


def start_costs(folder):
    """Rows of the milliseconds that a program which does nothing takes."""
    from specaudit.recorder.children import environment

    script, record = folder / "empty.py", folder / "start.jsonl"
    script.touch()
    handed_over = [
        f"{n}={v}" for n, v in environment(record).items() if n.startswith(("SPEC", "PY"))
    ]
    commands = {
        "bare": ["env", PYTHON, script],
        "as a recorded child": ["env", *handed_over, PYTHON, script],
        "under `specaudit record`": [*SPECAUDIT, "record", "-o", record, script],
    }
    return [(name, f"{cost.cpu * 1e3:.0f}") for name, cost in side_by_side(commands, 9).items()]


def main():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as name,
        subprocess.Popen([PYTHON, "-c", _SERVICE], **pipes) as service,
    ):
        folder, url = Path(name), f"{service.stdout.readline().strip()}/v1/charges"
        header = ("client", "bare µs", "added µs", "share", "added µs, in a `try`")
        table("A POST on loopback", header, asyncio.run(request_costs(url, folder / "a.jsonl")))
        header = ("requests", "kB held", "bytes written for each")
        table("Memory", header, asyncio.run(memory(url, folder / "b.jsonl")))
        table("Start-up", ("program", "CPU ms"), start_costs(folder))
        service.communicate("\n")


if __name__ == "__main__":
    main()
