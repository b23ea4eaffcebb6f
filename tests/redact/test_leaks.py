"""Secrets are planted in every text that a user can give, and looked for in every output."""

import hashlib
import json
import re
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from langchain_core.tools import tool

import specaudit
from specaudit import report
from tests.redact.planted import PLANTED, leaked
from tests.support import line, run, write_journal

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.slow]

TEXTS = [text for text, _ in PLANTED.values()]
OTHER_COMMANDS = [
    ("plan",),
    ("plan", "--format", "json"),
    *(("graph", "--format", name) for name in ("mermaid", "dot", "graphml")),
]


def everything_shown(path, *, traced, options=()):
    formats = [word for name in report.FORMATS for word in ("--format", f"{name}=out.{name}")]
    results = {"check": run("check", path, *formats, *options)}
    results["update"] = run("check", path, "--baseline", "out.baseline", "--update-baseline")
    traces = [("trace", *traced, *options, "--format", name) for name in ("text", "json")]
    for command in (*OTHER_COMMANDS, *traces):
        results[" ".join(command)] = run(*command, path)
    assert [name for name, result in results.items() if result.returncode > 1] == []
    shown = {name: result.stdout + result.stderr for name, result in results.items()}
    return shown | {file.name: file.read_text() for file in Path().glob("out.*")}


def leaks_in(shown):
    return {name: kinds for name, text in shown.items() if (kinds := leaked(text))}


def test_no_text_of_a_journal_shows_a_secret():
    events = [
        line("journal", version=1, blind_spots=TEXTS),
        line("register", effect="send", class_="compensable", compensator="unsend"),
        line("fork", unit="u", branches=["B", *TEXTS]),
    ]
    for text in TEXTS:
        call = line("effect", unit="u", branch=text, effect="send", intent=text, args={"to": text})
        events += [
            line("note", unit="u", branch=text, text=text),
            line("write", unit="u", branch=text, resource=text, version=text, origin=text, at=text),
            line("read", unit="u", branch="B", resource=text, version=text),
            call | {"key": text, "receipt": text, "id": text, "cause": {"why": text}},
            call | {"effect": text},
            line("rollback", unit="u", branch=text),
        ]
    write_journal(Path("run.jsonl"), [*events, line("merge", unit="u", winners=["B"])])
    shown = everything_shown("run.jsonl", traced=("--unit", "u"), options=["--show-args"])
    assert leaks_in(shown) == {}
    assert "[secret]" in shown["out.json"]


def test_no_error_shows_a_secret():
    fields = ("type", "ts", "outcome", "branch", "unit", "of")
    events = [line("result", of="e", outcome="ok") | {f: text} for text in TEXTS for f in fields]
    write_journal(Path("run.jsonl"), [line("note"), *events])
    results = [run("check", "run.jsonl", "--format", name) for name in ("concise", "json")]
    assert [(r.returncode, leaked(r.stdout + r.stderr)) for r in results] == [(2, [])] * 2


def test_a_record_keeps_no_secret_and_its_reports_no_digest():
    @tool
    def send(to: str, text: str, code: str) -> str:
        """Send."""
        if text in TEXTS[::2]:
            raise ValueError(text)
        return text

    Path("specaudit.toml").write_text(
        '[effects.send]\nclass = "irreversible"\nwrites = "codes"\nversion = "{args.code}"'
    )
    with specaudit.record("run.jsonl"):
        for text in TEXTS * 2:
            with suppress(ValueError):
                send.invoke({"to": "555-0142", "text": text, "code": "4821"})
    assert leaked(Path("run.jsonl").read_text()) == []
    shown = everything_shown("run.jsonl", traced=("--effect", "send"))
    assert leaks_in(shown) == {}
    assert "args #1" in shown["out.text"]
    guess = hashlib.sha256(b"4821").hexdigest()[:8]
    for name, text in shown.items():
        assert not re.search(rf"555-0142|{guess}|sha256:|hmac:|args [0-9a-f]{{8}}", text), name


def test_a_report_is_the_same_whatever_the_hidden_values():
    """So nothing in it, a fingerprint or an id either, can confirm a guess at them."""

    def reports(pin):
        attributes = {
            "openinference.span.kind": "TOOL",
            "tool.name": "unlock",
            "input.value": json.dumps({"door": pin}),
        }
        spans = [
            {
                "traceId": "1" * 32,
                "spanId": f"{number}" * 16,
                "name": "unlock",
                "startTimeUnixNano": f"{number}000000000",
                "endTimeUnixNano": f"{number}500000000",
                "status": {"code": 2},
                "attributes": [
                    {"key": key, "value": {"stringValue": value}}
                    for key, value in attributes.items()
                ],
            }
            for number in (1, 2)
        ]
        write_journal(Path("spans.json"), [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
        return everything_shown("spans.json", traced=("--effect", "unlock"))

    first = reports("4821")
    assert "duplicate-effect" in first["out.sarif"]
    first.pop("update")  # the second finds the baseline written
    assert first.items() <= reports("9977").items()


def test_a_signed_url_that_cannot_be_reached_is_named_without_its_signature():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        url = f"http://jo:hunter2x@{address}/run.jsonl?X-Amz-Signature=swordfish&t=tr0ub4dor"
        result = run("check", url, f"http://{address}/runs")
    said = result.stdout + result.stderr
    assert (result.returncode, leaked(said), "itself failed" in said) == (2, [], False)
    assert f"http://{address}/run.jsonl: cannot read it" in said


def test_a_report_is_the_same_whatever_secret_it_masks():
    def reports(pin):
        text = f"door?pin={pin} front"
        call = line("effect", branch="A", effect="hold", intent=text, key=text, receipt=text)
        events = [
            line("register", effect="hold", class_="compensable", compensator="free"),
            line("register", effect="free", class_="idempotent"),
            line("fork", unit=text, branches=["A", "B"]),
            line("write", branch="A", resource=text, version=text, at=text),
            line("read", branch="B", resource=text),
            call | {"id": text},
            call | {"effect": text},
            line("merge", unit=text, winners=["B"]),
        ]
        Path("out.baseline").unlink(missing_ok=True)
        write_journal(Path("run.jsonl"), events)
        return everything_shown("run.jsonl", traced=("--effect", "hold"))

    first, second = reports("4821"), reports("9977")
    assert [name for name in first if first[name] != second[name]] == []
