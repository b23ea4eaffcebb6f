"""`specaudit provoke` as a gate: its exits, its safety, and what it leaves behind."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import specaudit
from specaudit.errors import UsageError
from specaudit.recorder.faults.orders import Injection, name_of, scenario_named

from tests.provoke.corpus.world import serving
from tests.provoke.support import report_of, run_pytest, tried
from tests.support import COMMAND, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

PRELUDE = """\
import os, subprocess, sys, time
from urllib.request import urlopen
URL = sys.argv[1]
def post(path="/charge"):
    return urlopen(URL + path, b'{"ref": "o-1"}', timeout=5).read()
"""
RETRYING = """
    try:
        post()
    except TimeoutError:
        post()
"""


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def other():
    with serving() as server:
        yield server


@pytest.fixture
def provoke(server):
    def provoke(source, *options, disposable=("--disposable", "127.0.0.1")):
        Path("app.py").write_text(PRELUDE + dedent(source))
        return report_of(*disposable, *options, "--", "app.py", server.url)

    return provoke


def error_of(report):
    assert (report["status"], report["findings"]) == (2, [])
    return report["errors"][0]["message"]


def test_a_fault_is_named_as_it_is_read():
    scenario = (
        Injection("reset", "POST api.example.com/rpc tools/call pay", 2, "main/task-1", times=3),
        Injection("resume", "node ask"),
    )
    assert scenario_named(name_of(scenario)) == scenario
    with pytest.raises(UsageError, match="is not the name of a fault"):
        scenario_named("lost POST /charge")


def test_a_finding_has_a_proof_that_check_accepts_and_the_baseline_hides_it(provoke):
    (finding,) = provoke(RETRYING)["findings"]
    assert finding["message"] == (
        "if the reply to POST /charge (app.py:5) is lost, it is done twice: "
        "the program sends it again, with no key"
    )
    assert [each.rule for each in specaudit.audit(finding["file"]).findings] == [finding["rule"]]
    assert provoke(RETRYING, "--baseline", "known.json", "--update-baseline")["status"] == 0
    assert provoke(RETRYING, "--baseline", "known.json")["status"] == 0


def test_a_presumption_is_stated_and_the_policy_overrides_it(provoke):
    source = RETRYING.replace("post()", "post('/parcels/17/ship')")
    report = provoke(source)
    assert (report["status"], len(report["notes"])) == (0, 1)
    setting, _, table = report["notes"][0].partition("write ")[2].partition(" under ")
    Path("specaudit.toml").write_text(f"{table}\n{setting}")
    assert provoke(source)["status"] == 1


@pytest.mark.parametrize("setting", ['class = "pure"', "repeatable = true"])
def test_the_policy_clears_a_call(provoke, setting):
    Path("specaudit.toml").write_text(f'[effects."POST */charge"]\n{setting}')
    assert provoke(RETRYING + '    post("/email")')["status"] == 0


def test_only_the_rows_of_one_run_count_and_the_policy_clears_a_file(provoke):
    source = """
        def pay():
            with open("paid.csv", "a") as table:
                table.write("o-1,500\\n")
            post("/orders")
        try:
            pay()
        except TimeoutError:
            pay()
    """
    (finding,) = provoke(source)["findings"]
    assert "paid.csv may get the same row twice" in finding["message"]
    assert provoke(source.replace("except TimeoutError", "except KeyError"))["status"] == 0
    setting, _, table = finding["fix"].partition("write ")[2].partition(" under ")
    Path("specaudit.toml").write_text(f"{table}\n{setting}")
    assert provoke(source)["status"] == 0


@pytest.mark.parametrize(
    ("source", "policy"),
    [
        (
            RETRYING.replace("post()", "post('/webhook')"),
            '[effects."POST */webhook"]\nclass = "idempotent"\nkeyless = true',
        ),
        (
            "try:\n post('/seats')\nexcept TimeoutError:\n post('/seats/back'), post('/seats')",
            '[effects."POST */seats"]\ncompensator = "POST */seats/back"',
        ),
    ],
)
def test_the_policy_says_what_a_name_does_not(provoke, source, policy):
    fault = ("--fault", f"timeout POST 127.0.0.1{re.search('/[a-z]+', source)[0]}")
    assert provoke(source, *fault)["status"] == 1
    Path("specaudit.toml").write_text(policy)
    assert provoke(source, *fault)["status"] == 0


def test_same_as_ties_a_fallback_that_shares_no_values_to_its_call(provoke):
    source = "try:\n post('/sms')\nexcept TimeoutError:\n urlopen(URL + '/backup/send', b'n=1')"
    assert provoke(source)["status"] == 0
    Path("specaudit.toml").write_text(
        '[effects."POST */backup/send"]\nsame_as = "POST */sms"\n'
        '[effects."POST */sms"]\nclass = "irreversible"'
    )
    (finding,) = provoke(source)["findings"]
    assert "the second time by POST /backup/send" in finding["message"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("post(); 1 / 0", (), "the clean run exited with status 1: ZeroDivisionError"),
        ("urlopen(URL + '/status')", (), "there is no point to try"),
        ("post()", ("--fault", "timeout POST 127.0.0.1/refund"), "never fired"),
        ("post()", ("--budget", "0"), "no fault was tried: "),
        ("post()", ("--reset", "echo broken; exit 3"), "the reset command exited with status 3"),
        ("time.sleep(60)", ("--run-limit", "0.5"), "the clean run was stopped after 0.5 s"),
        ("os.path.exists('done') or post(); open('done', 'w')", (), "give --reset COMMAND"),
    ],
)
def test_it_does_not_pass_on_nothing(provoke, source, options, message):
    assert message in error_of(provoke(source, *options))


def test_a_call_that_only_the_first_runs_happen_to_make_is_no_error(provoke):
    report = provoke("""
        post()
        with open("starts", "ab") as starts:
            starts.write(b".")
        if os.path.getsize("starts") <= 2:
            post("/notify")
    """)
    assert (report["status"], report["errors"]) == (0, [])
    assert {t["why"] for t in report["trials"] if "/notify" in t["fault"]} >= {"it never fired"}
    assert any("is not deterministic" in note for note in report["notes"])


def test_a_key_that_names_an_alert_may_be_used_for_its_updates(provoke):
    source = """
        for action in (b"trigger", b"resolve"):
            body = b'{"dedup_key": "db", "id": "db", "action": "%%s"}' %% action
            urlopen(URL + %r, body)
    """
    assert provoke(source % "/pagerduty")["findings"] == []
    assert [f["rule"] for f in provoke(source % "/notify")["findings"]] == ["key-collision"]


def test_a_run_that_hangs_is_stopped_and_its_effects_still_count(provoke):
    source = RETRYING + "        time.sleep(60)"
    report = provoke(source, "--run-limit", "3", "--fault", "timeout POST 127.0.0.1/charge")
    assert report["status"] == 1


def test_the_budget_reports_what_it_left_untried(provoke):
    source = "try:\n post()\nexcept TimeoutError:\n time.sleep(6)"
    report = provoke(source, "--budget", "6")
    assert (report["status"], len(tried(report))) == (0, 1)
    assert report["notes"] == ["the time ran out with 3 faults untried; raise --budget"]


def test_nothing_reaches_a_server_that_the_command_did_not_start(provoke, server, other):
    source = f"""
        for act in (post, lambda: urlopen("{other.url}/status")):
            try:
                act()
            except OSError:
                pass
    """

    message = error_of(provoke(source, disposable=("--disposable", f"127.0.0.1:{other.mail_port}")))

    assert f"--disposable 127.0.0.1:{server.server_port}" in message
    assert f"--allow-reads 127.0.0.1:{other.server_port}" in message
    assert server.world.requests == other.world.requests == 0


def test_allow_reads_lets_only_reads_and_model_calls_through(provoke, server):
    Path("specaudit.toml").write_text('allow_reads = ["localhost"]')
    source = """
        urlopen(URL + "/status")
        urlopen(URL + "/v1/chat/completions", b'{"messages": []}')
        post()
    """
    assert "add --disposable 127.0.0.1:" in error_of(provoke(source, disposable=()))
    assert (server.world.requests, server.ledger()) == (2, {})


def test_a_proxy_must_be_disposable_too(provoke, server, other):
    source = f"""
        from urllib.request import ProxyHandler, build_opener
        os.environ.pop("no_proxy", None), os.environ.pop("NO_PROXY", None)
        build_opener(ProxyHandler({{"http": "{other.url}"}})).open(URL + "/charge", b"{{}}")
    """
    for named, missing in ((server, other), (other, server)):
        message = error_of(provoke(source, disposable=("--disposable", named.url)))
        assert message.endswith(f"add --disposable 127.0.0.1:{missing.server_port}")
    assert server.world.requests == other.world.requests == 0


@pytest.mark.parametrize(
    "act",
    [
        "import requests; os.environ['no_proxy'] = '*'; requests.post('https://127.0.0.1:{}')",
        "import smtplib; smtplib.SMTP('127.0.0.1', {})",
    ],
)
def test_not_even_a_connection_is_opened(provoke, act):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        message = error_of(provoke(act.format(port), disposable=()))
        assert message.endswith(f"add --disposable 127.0.0.1:{port}")
        assert select.select([listener], [], [], 0)[0] == []


def test_a_python_child_is_held_to_the_same(provoke, server):
    source = """
        code = f"from urllib.request import urlopen; urlopen('{URL}/charge', b'{{}}')"
        subprocess.run([sys.executable, "-c", code], env={})
    """
    assert "was refused before it was sent" in error_of(provoke(source, disposable=()))
    assert server.world.requests == 0


@pytest.mark.parametrize("start", ["thread", "child"])
def test_a_server_that_the_command_starts_needs_no_option(start):
    source = """
        import http.server, multiprocessing, threading
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(204), self.end_headers()
        def serve(ports):
            server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
            ports.put(server.server_port), server.serve_forever()
        if __name__ == "__main__":
            ports = multiprocessing.Queue()
            kind = threading.Thread if URL == "thread" else multiprocessing.Process
            kind(target=serve, args=(ports,), daemon=True).start()
            URL = f"http://localhost:{ports.get()}"
            post()
    """
    Path("app.py").write_text(PRELUDE + dedent(source))
    report = report_of("--", "app.py", start)
    assert (report["status"], report["errors"]) == (0, [])


@pytest.mark.parametrize(("key", "faults"), [("", ["crash POST 127.0.0.1/pay"]), ("keyed", [])])
def test_an_id_that_a_restarted_server_gives_out_again_proves_nothing(key, faults):
    source = """
        import http.server, itertools, threading
        from urllib.request import Request
        numbers = itertools.count(1000)
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(200), self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(b'{"id": "pay_%d", "state": "paid"}' % next(numbers))
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        if not os.path.exists("paid"):
            headers = {"Idempotency-Key": "o-1"} if URL else {}
            urlopen(Request(f"http://127.0.0.1:{server.server_port}/pay", b"{}", headers)).read()
            open("paid", "w").close()
    """
    Path("app.py").write_text(PRELUDE + dedent(source))

    report = report_of("--reset", "rm -f paid", "--", "app.py", key)

    assert [finding["fault"] for finding in report["findings"]] == faults
    assert "crash POST 127.0.0.1/pay" in [trial["fault"] for trial in tried(report)]


def test_what_cannot_be_seen_into_stops_it_after_one_run(provoke, server):
    source = """
        import socket, sqlite3
        sqlite3.connect("local.db").execute("select 1")
        socket.socket(socket.AF_UNIX).connect("db.sock")
        subprocess.run(["true"])
        post()
    """
    with socket.socket(socket.AF_UNIX) as database:
        database.bind("db.sock")
        database.listen(50)
        message = error_of(provoke(source))
        assert message.endswith(f"add --disposable {Path.cwd()}/db.sock --disposable true")
        assert server.world.requests == 1
        assert provoke(source, "--disposable", "db.sock", "--disposable", "true")["status"] == 0


def test_a_database_driver_written_in_c_is_seen(provoke):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        threading.Thread(target=lambda: listener.accept()[0].close(), daemon=True).start()
        source = f"""
            import contextlib, psycopg
            with contextlib.suppress(psycopg.Error):
                psycopg.connect(host="127.0.0.1", port={port}, user="dummy", connect_timeout=2)
        """
        message = error_of(provoke(source, disposable=()))
    assert message.endswith(f"add --disposable 127.0.0.1:{port}")


def test_what_only_a_failure_path_starts_is_refused(provoke):
    source = "try:\n post()\nexcept OSError:\n subprocess.run(['touch', 'reached'])"
    assert error_of(provoke(source)).endswith("add --disposable touch")
    assert not Path("reached").exists()


def test_a_python_child_that_does_not_record_is_not_seen_into(provoke):
    source = "subprocess.run([sys.executable, '-I', '-c', '']); post()"
    assert "add --disposable python" in error_of(provoke(source))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_child_behind(how):
    Path("app.py").write_text(
        "import os, subprocess, time\n"
        "pids = [subprocess.Popen(['sleep', '60'], start_new_session=n).pid for n in (0, 1)]\n"
        "open('new', 'w').write(str([os.getpid(), *pids])); os.rename('new', 'pids')\n"
        "time.sleep(60)"
    )
    command = subprocess.Popen(
        [*COMMAND, "provoke", "app.py"],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(how, signal.SIG_DFL),  # a background job ignores SIGINT
    )
    while not os.path.exists("pids"):
        assert command.poll() is None
        time.sleep(0.02)
    children = [psutil.Process(pid) for pid in json.loads(Path("pids").read_text())]

    command.send_signal(how)

    assert command.wait(20) not in (0, 1)
    _, alive = psutil.wait_procs(children, timeout=3)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_latent_faults_in_tools_that_send_nothing():
    Path("app.py").write_text(
        dedent("""
        from langchain.agents import create_agent
        from langchain.agents.middleware import ToolRetryMiddleware
        from langchain_core.language_models import GenericFakeChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.tools import tool
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, StateGraph
        from langgraph.types import RetryPolicy, interrupt

        def fake(name):
            return tool(name, description=name)(lambda order: "ok")
        def pay(state):
            fake("get_price").invoke("o-1")
            fake("charge").invoke("o-1")
        def ask(state):
            fake("send_mail").invoke("o-1")
            interrupt("ship?")
        class Model(GenericFakeChatModel):
            def bind_tools(self, tools, **options):
                return self

        call = {"name": "refund", "args": {"order": "o-1"}, "id": "1"}
        model = Model(messages=iter([AIMessage("", tool_calls=[call]), "done"]))
        retry = ToolRetryMiddleware(initial_delay=0)
        create_agent(model, [fake("refund")], middleware=[retry]).invoke({"messages": ["refund"]})
        graph = StateGraph(dict).add_node(pay, retry_policy=RetryPolicy(0, jitter=False))
        graph.add_node(ask).add_edge(START, "pay").add_edge("pay", "ask")
        graph.compile(InMemorySaver()).invoke({}, {"configurable": {"thread_id": "t"}})
        """)
    )
    Path("test_app.py").write_text("import runpy\ndef test_app(): runpy.run_path('app.py')")

    shown = run_pytest().stdout

    faults = re.findall(r"(?m)^  replay: .*fault=(.*)'", shown)
    assert faults == ["timeout refund", "retry node pay", "resume node ask"], shown


def test_a_command_that_is_not_python_is_not_run():
    result = run("provoke", "--", "touch", "reached")
    assert (result.returncode, Path("reached").exists()) == (2, False)


# Under pytest

TESTS = """
import httpx, pytest

@pytest.fixture
def charges():
    with open("setups", "a") as setups:
        setups.write("x")
    return []

def checkout(charges, headers):
    def answer(request):
        charges.append(request)
        return httpx.Response(200, json={"id": "ch_1"})
    client = httpx.Client(transport=httpx.MockTransport(answer))
    for _ in range(2):
        try:
            return client.post("https://pay.invalid/charge", json={"ref": "o-1"}, headers=headers)
        except httpx.TimeoutException:
            pass

def test_no_key(charges):
    assert not charges
    checkout(charges, {})

class TestKeyed:
    def test_key(self, charges):
        assert not charges and not vars(self)
        self.reply = checkout(charges, {"Idempotency-Key": "o-1"})
        assert len(charges) == 1

def test_no_effect():
    open("ran", "x").close()
"""


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n", "1")])
def test_pytest_runs_again_only_the_tests_that_had_an_effect(options):
    Path("test_shop.py").write_text(TESTS)

    result = run_pytest(*options)

    assert result.returncode == 1, result.stdout
    assert "1 failed, 2 passed" in result.stdout
    assert "FAILED test_shop.py::test_no_key" in result.stdout
    assert len(Path("setups").read_text()) > 8
    replay = result.stdout.partition("replay: ")[2].partition("\n")[0]
    again = subprocess.run(replay, shell=True, capture_output=True, text=True, check=False)
    assert (again.returncode, "1 faulted run" in again.stdout) == (1, True)


def test_pytest_tells_aws_operations_that_add_from_those_that_set():
    Path("test_aws.py").write_text(
        dedent("""
        import boto3, moto
        @moto.mock_aws
        def test_queue():
            keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
            sqs, ssm = (boto3.client(name, "us-east-1", **keys) for name in ("sqs", "ssm"))
            url = sqs.create_queue(QueueName="jobs")["QueueUrl"]
            ssm.put_parameter(Name="queue", Value=url, Type="String", Overwrite=True)
            sqs.send_message(QueueUrl=url, MessageBody="job-1")
        """)
    )
    assert re.findall(r"(?m)^  replay: .* (\w+)'", run_pytest().stdout) == ["SendMessage"]


def test_pytest_audits_a_tests_first_run_and_not_its_last():
    Path("test_shop.py").write_text(TESTS)
    run_pytest("--specaudit", "--specaudit-journals=kept", "-k", "no_key")
    (record,) = Path("kept").rglob("*.jsonl")
    assert specaudit.audit(record).summary.calls == {"POST pay.invalid/charge": 1}


def test_pytest_puts_audited_and_provoked_faults_into_one_baseline():
    audited = """
def test_audited(specaudit_journal):
    for _ in range(2):
        specaudit_journal.effect("notify", intent="c-41")
"""
    Path("test_shop.py").write_text(TESTS.replace('"x")', '"a")') + audited)
    baseline = "--specaudit-baseline=known.json"

    assert run_pytest(baseline, "--specaudit-update-baseline").returncode == 0

    faults = json.loads(Path("known.json").read_text())["faults"]
    assert {each["effect"] for each in faults} == {"POST pay.invalid/charge", "notify"}
    again = run_pytest(baseline)
    assert (again.returncode, "stale" in again.stdout) == (0, False)


@pytest.mark.parametrize(
    ("entry", "faults"),
    [
        ('class = "irreversible"', ["retry node pay"]),
        ('class = "idempotent"\nkey = "{args.order}"', []),
    ],
)
def test_pytest_runs_a_node_again_that_the_policy_calls_an_effect(entry, faults):
    Path("specaudit.toml").write_text(f"[effects.pay]\nnode = true\n{entry}")
    Path("test_graph.py").write_text(
        dedent("""
        from langgraph.graph import START, StateGraph
        from langgraph.types import RetryPolicy
        def test_graph():
            graph = StateGraph(dict)
            graph.add_node("pay", lambda state: {}, retry_policy=RetryPolicy(0, jitter=False))
            graph.add_edge(START, "pay").compile().invoke({"order": "o-1"})
        """)
    )
    shown = run_pytest().stdout
    assert "1 faulted run" in shown
    assert re.findall(r"(?m)^  replay: .*fault=(.*)'", shown) == faults, shown


def test_a_read_does_not_stand_for_a_tool_that_the_policy_calls_an_effect(provoke):
    Path("specaudit.toml").write_text('[effects.pay]\nclass = "irreversible"')
    source = """
        from langchain_core.tools import tool
        pay = tool("pay", description="Pay.")(lambda order: urlopen(URL + "/status").status)
        pay.with_retry(wait_exponential_jitter=False).invoke("o-1")
    """
    assert provoke(source, "--fault", "timeout pay")["status"] == 1


def test_pytest_provokes_a_test_with_the_rules_of_its_marker():
    marked = '@pytest.mark.specaudit(ignore="key-scope")\ndef test_no_key'
    Path("test_shop.py").write_text(TESTS.replace("def test_no_key", marked))
    result = run_pytest("--specaudit", "-k", "no_key")
    assert (result.returncode, "faulted runs" in result.stdout) == (0, True), result.stdout


def test_pytest_stops_a_faulted_run_at_its_limit():
    Path("test_shop.py").write_text(TESTS.replace("   pass", "   __import__('time').sleep(60)"))
    options = ("--specaudit-run-limit=0.2", "--specaudit-fault=timeout POST pay.invalid/charge")
    result = run_pytest("-k", "no_key", *options)
    assert (result.returncode, "1 gave up" in result.stdout) == (0, True), result.stdout


def test_pytest_with_no_effect_is_no_pass():
    Path("test_shop.py").write_text(TESTS)
    result = run_pytest("-k", "no_effect")
    assert (result.returncode, "no fault was tried" in result.stdout) == (2, True)


def test_pytest_guards_fixtures_and_does_not_blame_a_tests_own_clean_up(server):
    Path("test_box.py").write_text(
        dedent(f"""
        import httpx, pytest
        @pytest.fixture
        def client():
            with httpx.Client(base_url="{server.url}", trust_env=False) as client:
                client.post("/seed")
                yield client
        def test_box(client):
            box = client.post("/sandboxes", json={{"ref": "job-1"}}).json()
            assert client.get("/status").status_code == 200
            client.delete(f"/sandboxes/{{box['id']}}")
        """)
    )
    refused = run_pytest()
    assert (refused.returncode, server.world.requests) == (2, 0)
    assert "--specaudit-disposable" in refused.stdout
    allowed = run_pytest("--specaudit-disposable=127.0.0.1", "--specaudit-reset=true")
    assert allowed.returncode == 0, allowed.stdout
