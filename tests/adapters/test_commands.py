"""`record`, `convert` and `init`, as a user runs them."""

import json
import re
import stat
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from langchain_core.tools import tool as as_tool

import specaudit
from specaudit import adapters
from specaudit.adapters.common.transcript import Place, Transcript
from specaudit.config import load_config
from tests.adapters.agents import BEST_OF, POLICY, World, chain
from tests.adapters.support import DATA, audit
from tests.incidents import command
from tests.support import SAMPLES, run

pytestmark = pytest.mark.slow

RECORDS = {
    "temporal": (DATA / "temporal", (DATA / "temporal.toml").read_text()),
    "otlp": (DATA / "otlp" / "best-of-three.jsonl", (DATA / "otlp.toml").read_text()),
    "langgraph": (DATA / "langgraph" / "format-1.jsonl", POLICY + BEST_OF),
}


def told(result):
    return [(f.rule, f.message, f.primary.origin, f.primary.at) for f in result.findings]


@pytest.mark.parametrize("source_format", RECORDS)
def test_a_converted_record_audits_the_same_with_no_configuration(source_format):
    path, policy = RECORDS[source_format]
    direct = audit(path, source_format, policy)
    done = run("convert", "--from", source_format, path, "--config", "policy.toml", "-o", "j.jsonl")
    assert (done.returncode, done.stderr) == (0, "")
    converted = specaudit.audit("j.jsonl", config=specaudit.Config())
    assert (told(converted), converted.errors) == (told(direct), [])
    assert converted.summary.blind_spots == direct.summary.blind_spots
    assert stat.S_IMODE(Path("j.jsonl").stat().st_mode) == 0o600


def test_convert_writes_nothing_from_part_of_a_record():
    done = run(
        "convert", "--from", "temporal", DATA / "temporal" / "race.run2.json", "-o", "j.jsonl"
    )
    assert (done.returncode, Path("j.jsonl").exists()) == (2, False)
    assert "temporal workflow show" in done.stderr


@pytest.mark.parametrize("given", RECORDS)
@pytest.mark.parametrize("actual", RECORDS)
def test_the_wrong_format_gets_one_message_that_names_the_right_one(actual, given):
    path = DATA / "temporal" / "cand-A.json" if actual == "temporal" else RECORDS[actual][0]
    advice = [error.message for error in audit(path, given).errors]
    assert advice == [f"this is {actual} data; give --from {actual}"] * (given != actual)


def test_convert_tells_the_format_by_itself():
    done = run("convert", RECORDS["otlp"][0])
    assert (done.returncode, json.loads(done.stdout.splitlines()[0])["source"]) == (0, "otlp")


@pytest.mark.parametrize(
    ("source_format", "tool", "fan_out"),
    [
        ("temporal", "reserve(by, seat)", "Cand"),
        ("otlp", "send_email(to, body)", "cand"),
        ("langgraph", "charge(order, cents)", "candidate"),
    ],
)
def test_init_drafts_a_policy_that_excuses_nothing(source_format, tool, fan_out):
    assert run("init", RECORDS[source_format][0]).returncode == 0
    drafted = Path("specaudit.toml").read_text()
    assert tool in drafted
    assert f"# [speculation.{fan_out}]" in drafted
    assert {entry.effect_class for entry in load_config().effects.values()} == {"irreversible"}


def test_init_reads_a_tool_list_and_takes_no_hint_on_trust():
    odd = 'x"]\nclass = "pure" # \x1b[2J\x7f\\'
    tools = [
        {"name": "lookup", "annotations": {"readOnlyHint": True, "open_world_hint": False}},
        {"name": odd, "inputSchema": {"type": "object", "properties": {odd: {}, "b": {}}}},
    ]
    Path("tools.json").write_text(json.dumps({"id": 1, "result": {"tools": tools}}, indent=2))
    done = run("init", "tools.json", "-o", "-")
    irreversible = {"class": "irreversible"}
    assert tomllib.loads(done.stdout) == {"effects": {"lookup": irreversible, odd: irreversible}}
    assert "hints that it only reads" in done.stdout
    assert "readOnlyHint = true, openWorldHint = false" in done.stdout
    assert "\x1b" not in done.stdout


def test_init_does_not_override_what_a_journal_registers():
    done = run("init", SAMPLES, "-o", "-")
    assert "The journal registers it as" in done.stdout
    Path("drafted.toml").write_text(done.stdout)
    assert told(specaudit.audit(SAMPLES, config="drafted.toml")) == told(specaudit.audit(SAMPLES))


@pytest.mark.parametrize(
    ("name", "content"), [("specaudit.toml", "# mine"), ("pyproject.toml", "[tool.specaudit]")]
)
def test_init_neither_overwrites_nor_hides_a_configuration(name, content):
    Path(name).write_text(content)
    assert run("init").returncode == 2
    assert {file.name: file.read_text() for file in Path().iterdir()} == {name: content}


@pytest.mark.parametrize("command", [["app.py"], ["python", "-m", "app"]])
def test_record_runs_a_program_as_python_would(command):
    Path("helper.py").write_text("")
    Path("app.py").write_text(
        "import atexit, sys, helper\n"
        "from langchain_core.tools import tool\n"
        "atexit.register(tool(lambda to: '', description='Send.').invoke, {'to': 'late'})\n"
        "print(__name__, sys.argv[1:])\n"
        "def holds_the_globals(): pass\n"
        "unclosed = open('left', 'w')\n"
        "unclosed.write('flushed')\n"
        "sys.exit(7)\n"
    )
    done = run("record", "-o", "run.jsonl", "--", *command, "-o", "--help")
    assert (done.returncode, done.stdout) == (7, "__main__ ['-o', '--help']\n")
    assert Path("left").read_text() == "flushed"
    assert '"late"' in Path("run.jsonl").read_text()


def test_record_shows_the_programs_own_traceback():
    Path("app.py").write_text("1 / 0")
    done = run("record", "-o", "run.jsonl", "app.py")
    assert done.returncode == 1
    assert f'last):\n  File "{Path("app.py").resolve()}", line 1' in done.stderr


def test_record_refuses_what_it_cannot_run():
    done = run("record", "-o", "run.jsonl", "--", "no-such-command")
    assert (done.returncode, Path("run.jsonl").exists()) == (2, False)


def test_reading_a_record_imports_no_framework():
    script = (
        "import sys, specaudit\n"
        f"for name, path in {[(name, str(path)) for name, (path, _) in RECORDS.items()]}:\n"
        "    specaudit.audit(path, source_format=name)\n"
        "print([m for m in sys.modules if m.startswith(('lang', 'temporalio', 'opentelemetry'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(("actual", "given"), [("temporal", "langgraph"), ("otlp", "temporal")])
def test_a_folder_of_another_format_names_the_right_one(actual, given):
    [error] = audit(DATA / actual, given).errors
    assert error.message == f"this is {actual} data; give --from {actual}"


def test_a_file_of_another_format_among_histories_is_named():
    [error] = audit([DATA / "temporal", RECORDS["otlp"][0]], "temporal").errors
    assert error.message == "this is otlp data; give --from otlp"


def test_init_knows_a_built_in_tool_by_its_name_and_its_args():
    listed = {
        "transfer_to_billing": [],
        "transfer_to_savings": ["amount"],
        "transfer_to_human": [],
        "write_todos": ["todos"],
        "edit_file": ["file_path", "old_string", "new_string"],
        "delete": [],
    }
    tools = [
        {"name": name, "inputSchema": {"properties": dict.fromkeys(args, True)}}
        for name, args in listed.items()
    ]
    Path("tools.json").write_text(json.dumps({"tools": tools}))
    pure, irreversible = {"class": "pure"}, {"class": "irreversible"}
    assert tomllib.loads(run("init", "tools.json", "-o", "-").stdout)["effects"] == {
        "transfer_to_billing": pure,
        "transfer_to_savings": irreversible,
        "transfer_to_human": irreversible,
        "write_todos": pure,
        "edit_file": {"reads": "{args.file_path}", "writes": "{args.file_path}"},
        "delete": irreversible,
    }


def test_each_setting_that_init_offers_is_valid_as_it_stands():
    offered = re.sub(
        r"(?m)^# (\w+ = .*  # )", r"\1", run("init", DATA / "temporal", "-o", "-").stdout
    )
    Path("specaudit.toml").write_text(re.sub(r"(?m)^branch = .*", "", offered))
    charge = load_config().effects["charge"]
    assert (charge.identity, charge.once_per, charge.repeatable) == (
        ["cents", "order"],
        "history",
        True,
    )


def test_init_and_check_need_only_the_contract_of_an_adapter(monkeypatch):
    def transcribe(files, policy):
        transcript = Transcript("toy", files[0], policy)
        place = Place(files[0], 1, None, "the toy")
        transcript.acts.append(transcript.call(place, None, "beep", {"times": 1}, {}))
        return transcript

    toy = SimpleNamespace(transcribe=transcribe)
    monkeypatch.setitem(sys.modules, "toy", toy)
    monkeypatch.setitem(adapters.FORMATS, "toy", adapters.Format("toy", '"toy"', (".toy",)))
    Path("run.toy").write_text('{"toy": 1}')
    assert "[effects.beep]" in command("init", "run.toy", "-o", "-").out
    assert specaudit.audit("run.toy").summary.calls == {"beep": 1}


def test_init_points_out_a_tool_that_runs_a_sub_agent():
    helper = chain(World().send, saver=False)
    delegate = as_tool("delegate", description="Hand on.")(lambda: helper.invoke({"log": []}))
    with specaudit.record("run.jsonl"):
        delegate.invoke({})
    assert re.search(
        "other tools|no table:\n#   delegate", run("init", "run.jsonl", "-o", "-").stdout
    )


def test_init_drafts_tables_for_plain_requests_and_changes_no_verdict():
    def answer(request):
        return httpx.Response(500 if "mail" in request.url.path else 200, json={"id": "h_81736"})

    client = httpx.Client(transport=httpx.MockTransport(answer), base_url="https://shop.test")
    with specaudit.record("run.jsonl"):
        client.get("/orders/17")
        client.post("/charges", json={"order": "o1"}, headers={"Idempotency-Key": "k1"})
        client.delete(f"/holds/{client.post('/holds', json={'seat': '1A'}).json()['id']}")
        for _ in range(2):
            client.post("/mail", json={"to": "a@example.test"})
    before = told(specaudit.audit("run.jsonl"))
    assert run("init", "--from", "record", "run.jsonl").returncode == 0
    drafted = Path("specaudit.toml").read_text()
    assert set(load_config().effects) == {
        *(f"POST shop.test/{path}" for path in ("charges", "holds", "mail")),
        "DELETE shop.test/holds/*",
    }
    assert "no table:\n#   GET shop.test/orders/*" in drafted
    assert (
        'If the service honours that, it is "idempotent".\n[effects."POST shop.test/ch' in drafted
    )
    assert 'compensator = "DELETE shop.test/holds/*"' in drafted
    assert told(specaudit.audit("run.jsonl")) == before != []
