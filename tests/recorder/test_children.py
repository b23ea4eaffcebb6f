"""Programs in processes of their own: `specaudit record`, children, and what must not change."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import specaudit
from specaudit.recorder.facts import Actor, Child, Closed, Connection, Listener, Opened, Request
from tests.recorder.services import facts
from tests.support import run

pytestmark = pytest.mark.slow

POST = """
import sys, urllib.request
def post(name):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{sys.argv[1]}/{name}", b"a=1").close()
"""  # noqa: E501
FAMILY = """
import asyncio, multiprocessing, os, subprocess
from concurrent.futures import ProcessPoolExecutor
from specaudit.recorder import actors

async def from_asyncio(me):
    await (await asyncio.create_subprocess_exec(*me, "asyncio")).wait()

if __name__ == "__main__" and sys.argv[2:]:
    post(sys.argv[2])
elif __name__ == "__main__":
    me = [sys.executable, *sys.argv]
    subprocess.run([*me, "bare"], env={})
    subprocess.run(" ".join([*me, "shell"]), shell=True)
    os.system(" ".join([*me, "system"]))
    os.waitpid(os.posix_spawn(me[0], [*me, "posix"], os.environ), 0)
    asyncio.run(from_asyncio(me))
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=post, args=[method])
        process.start()
        process.join()
    with ProcessPoolExecutor(1) as pool:
        with actors.frames.inside(actors.Block("A")):
            pool.submit(post, "inside").result()
        pool.submit(post, "outside").result()
    with multiprocessing.Pool(1) as pool:
        pool.map(post, ["mapped"])
    os.execv(me[0], [*me, "exec"])
"""


def record(source, *args, **options):
    Path("app.py").write_text(source)
    return run("record", "--", "app.py", *args, **options)


def test_python_children_record_into_one_history(web):
    done = record(POST + FAMILY, web.url)
    assert done.returncode == 0, done.stderr
    names = {actor.id: actor.name for actor in facts(Actor)}
    sent = {request.effect.rpartition("/")[2]: request for request in facts(Request)}
    assert [f"/{name}" for name in sent] == [path for _, path, *_ in web.received]
    assert len(sent) == 12
    assert len({names[request.actor] for request in sent.values()}) == 12
    assert names[sent["bare"].actor] == "main/process-1"
    assert (sent["inside"].frame, sent["outside"].frame) == ("A", None)
    assert {(request.body, request.at) for request in sent.values()} == {
        (sent["bare"].body, "app.py:4")
    }
    assert {child.id for child in facts(Child)} <= {opened.child for opened in facts(Opened)}
    assert [opened.inherited for opened in facts(Opened)].count(False) == 1
    assert {fact.host for fact in facts(Connection)} <= {fact.host for fact in facts(Listener)}


def test_a_kill_loses_nothing(web):
    done = record(POST + "import os; post('last'); os.kill(os.getpid(), 9)", web.url)
    assert done.returncode == -signal.SIGKILL
    assert ([request.effect for request in facts(Request)], facts(Closed)) == (
        ["POST 127.0.0.1/last"],
        [],
    )


@pytest.mark.parametrize(
    ("source", "failed"),
    [
        ("", False),
        ("1 / 0", True),
        ("sys.exit('no')", True),
        ("exit(3)", True),
        ("exit()", False),
        ("raise SystemExit(1)", True),
        ("raise SystemExit(0)", False),
        ("try: sys.exit(2)\nexcept SystemExit as caught: print(caught.code)", False),
        ("try: sys.exit(2)\nexcept SystemExit as caught: caught.code = 0; raise", False),
    ],
)
def test_the_program_runs_as_it_does_without_the_recorder(source, failed, monkeypatch):
    Path("lib").mkdir()
    Path("lib/sitecustomize.py").write_text("print('their own start-up')")
    monkeypatch.setenv("PYTHONPATH", "lib")
    report = """
import sys
print(sys.argv, sys.path, __file__, sys.modules["sitecustomize"], input())
libraries = "asyncio http.client langgraph logging rich socket ssl subprocess typer".split()
print([name for name in libraries if name in sys.modules])
import http.client
print(type(http.client.__loader__), type(http.client.__spec__.loader))
"""
    recorded = record(report + source, "-o", input="typed")
    plain = subprocess.run(
        [sys.executable, "app.py", "-o"], input="typed", capture_output=True, text=True
    )
    farewell = "specaudit: recorded in run.jsonl; audit it: specaudit check run.jsonl\n"
    # Their start-up also runs in the Python that `specaudit` itself is.
    assert recorded.stdout == "their own start-up\n" + plain.stdout
    assert recorded.returncode == plain.returncode
    assert recorded.stderr == plain.stderr + farewell
    assert [closed.failed for closed in facts(Closed)] == [failed]


def test_pytest_runs_with_warnings_as_errors_and_each_test_is_an_actor(web):
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    tests = f"sys.argv[1:] = [{web.url!r}]\ndef test_a(): post('x')\ndef test_b(): post('x')\n"
    Path("test_it.py").write_text(POST + tests)
    done = run("record", "--", "pytest", "-q")
    assert (done.returncode, len(facts(Request))) == (0, 2), done.stdout + done.stderr
    assert [a.name for a in facts(Actor) if a.kind == "test"] == [
        "test_it.py::test_a",
        "test_it.py::test_b",
    ]


def test_a_command_that_is_not_python_is_named_and_its_python_is_recorded(web):
    Path("app.py").write_text(POST + "post('x')")
    Path("run.sh").write_text(f"#!/bin/sh\n{sys.executable} app.py {web.url}\nexit 3\n")
    Path("run.sh").chmod(0o755)
    assert run("record", "--", "./run.sh").returncode == 3
    assert [(child.program, child.python) for child in facts(Child)] == [("run.sh", False)]
    assert len(facts(Request)) == 1


def test_a_daemon_that_closes_every_descriptor_keeps_its_own_files_clean(web):
    daemon = "import os; os.closerange(3, 64)\nwith open('theirs', 'w'): post('x')"
    assert record(POST + daemon, web.url).returncode == 0
    assert (Path("theirs").read_text(), len(facts(Request))) == ("", 1)


def test_what_cannot_be_seen_into_is_named():
    import psycopg

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with specaudit.record("run.jsonl"):
            socket.create_connection(("127.0.0.1", port)).close()
            server.close()
            with pytest.raises(psycopg.OperationalError):
                psycopg.connect(host="127.0.0.1", port=port, password="hunter2")
            assert subprocess.check_output(["env"], env={"A": "hunter3"}) == b"A=hunter3\n"
            subprocess.run("cat /dev/null", shell=True)
            subprocess.run("echo hunter4 | cat", shell=True)
            subprocess.run([sys.executable, "-I", "-c", ""])
    assert [(c.port, c.client) for c in facts(Connection)] == [(port, None), (port, "psycopg")]
    assert [child.program for child in facts(Child)][:3] == ["env", "cat", "sh"]
    assert (facts(Child)[3].python, len(facts(Opened))) == (True, 1)
    assert "hunter" not in Path("run.jsonl").read_text()


@pytest.mark.parametrize("line", ["mysql -phunter2", "cat /keys/hunter2", "P=hunter2 x"])
def test_a_command_line_that_is_mistaken_for_a_program_is_not_kept(line):
    with specaudit.record("run.jsonl"), pytest.raises(FileNotFoundError):
        subprocess.run(line)
    assert len(facts(Child)) == 1
    assert "hunter" not in Path("run.jsonl").read_text()


@pytest.mark.parametrize(("folder", "gaps"), [("mine", 0), ("site-packages", 1)])
def test_a_library_that_cannot_be_tapped_is_a_gap_and_a_namesake_is_none(folder, gaps, monkeypatch):
    Path(folder).mkdir()
    Path(folder, "tenacity.py").touch()
    monkeypatch.setenv("PYTHONPATH", os.path.abspath(folder))
    assert record("import tenacity").returncode == 0
    assert Path("run.jsonl").read_text().count('"fact":"gap"') == gaps


def test_each_tap_waits_for_a_library_that_a_recording_knows_of():
    code = """
from importlib import import_module
from specaudit.recorder import session, taps
known = {*taps.installers, *session._ON_DEMAND}
for module in session._ON_DEMAND.values():
    import_module(f"specaudit.recorder.{module}")
assert set(taps.installers) == known
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_connections_of_c_libraries_are_named():
    import grpc
    import psycopg
    import psycopg2

    with socket.socket() as closed, specaudit.record("run.jsonl"):
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        port = closed.getsockname()[1]
        with pytest.raises(psycopg2.OperationalError):
            psycopg2.connect(host="127.0.0.1", port=port)
        grpc.insecure_channel(f"127.0.0.1:{port}").close()
        with pytest.raises(psycopg.OperationalError):
            asyncio.run(psycopg.AsyncConnection.connect(host="127.0.0.1", port=port))
    assert [(c.port, c.client) for c in facts(Connection)] == [
        (port, client) for client in ("psycopg2", "grpc", "psycopg")
    ]


def test_what_is_patched_can_still_be_pickled_and_a_stand_in_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", mock.Mock())
    with specaudit.record("run.jsonl") as file:
        assert pickle.loads(pickle.dumps(os.system)) is os.system
    assert file.gaps == 0


def test_a_patched_builtin_does_not_become_a_method():
    done = record("import sys\nclass Job:\n    exit = sys.exit\nJob().exit(3)")
    assert (done.returncode, [closed.failed for closed in facts(Closed)]) == (3, [True])


def test_a_python_that_would_not_record_is_refused():
    done = run("record", "--", "python", "-I", "-c", "")
    assert (done.returncode, "skips the start-up hook" in done.stderr) == (2, True)


def test_what_uvloop_does_in_c_is_recorded_too(web):
    uvloop = pytest.importorskip("uvloop")

    async def act():
        (await asyncio.open_connection("127.0.0.1", web.server_port))[1].close()
        (await asyncio.start_server(print, "127.0.0.1")).close()
        await (await asyncio.create_subprocess_exec(sys.executable, "-c", "", env={})).wait()
        await (await asyncio.create_subprocess_shell(f"{sys.executable} -c ''", env={})).wait()
        async with await asyncio.start_unix_server(lambda _, writer: writer.close(), "s"):
            (await asyncio.open_unix_connection("s"))[1].close()

    with specaudit.record("run.jsonl"):
        uvloop.run(act())
    assert [connection.port for connection in facts(Connection)] == [web.server_port, None]
    assert len(facts(Listener)) == 2
    assert [child.id for child in facts(Child)] == [opened.child for opened in facts(Opened)[1:]]


def test_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "lib")
    before = dict(os.environ)
    with specaudit.record("run.jsonl"), specaudit.record("inner.jsonl"):
        assert os.environ["PYTHONPATH"] != "lib"
    assert dict(os.environ) == before


def test_digests_compare_under_one_key_and_the_key_is_not_in_the_record(web, monkeypatch, tmp_path):
    monkeypatch.delenv("SPECAUDIT_KEY")
    for home in ("one", "one", "other"):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / home))
        record(POST + "post('x')", web.url)
    first, again, other = (request.body for request in facts(Request))
    assert first == again != other
    assert Path("one/specaudit/key").read_text().strip() not in Path("run.jsonl").read_text()


@pytest.mark.parametrize("folder", ["app", "on_the_path"])
def test_a_programs_own_modules_are_not_hidden_by_those_of_the_recorder(folder, web, monkeypatch):
    names = "json, platform, uuid, tempfile"
    for each in ("app", "on_the_path"):
        Path(each).mkdir()
    for name in names.split(", "):
        Path(folder, f"{name}.py").write_text("OWN = True")
    Path("app/main.py").write_text(
        f"import http.client, specaudit, {names}\n"
        f"assert all(module.OWN for module in ({names}))\n"
        "with specaudit.fork('f'):\n"
        f"    http.client.HTTPConnection('127.0.0.1', {web.server_port}).request('POST', '/a')\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("on_the_path"))
    with specaudit.record("run.jsonl"):
        subprocess.run([sys.executable, "app/main.py"], check=True)
    assert [request.effect for request in facts(Request)] == ["POST 127.0.0.1/a"]
