"""A journal reads the same however it was saved, and bad input gets a file, a line and a cause."""

import gzip
import json
import os
import resource
from contextlib import suppress
from functools import partial
from random import Random

import pytest

import specaudit
from specaudit.errors import BadLineError
from specaudit.files import MAX_LINE_LENGTH, zstd
from specaudit.graph.lineage import MAX_FORK_DEPTH
from specaudit.journal.decoding import MAX_JSON_DEPTH, decode
from specaudit.journal.history import MAX_PROBLEMS
from specaudit.journal.reader import Journal
from tests.support import SAMPLES, found, line, run, write_journal

INCIDENT = (SAMPLES / "incident-stale-override.jsonl").read_text()
LARGE = (SAMPLES / "order-fulfilment.jsonl").read_text()
FORK = line("fork", unit="u", branches=["A", "B"])
MERGE = line("merge", unit="u", winners=["A"])


def saved(tmp_path, content, name="run.jsonl"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def errors(source, **options):
    return [(error.line, error.message) for error in specaudit.audit(source, **options).errors]


SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "bom-on-each-line": lambda text: text.replace("\n{", "\n\ufeff{").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no-final-newline": lambda text: text.rstrip().encode(),
    "blank-lines-at-the-end": lambda text: (text + "\n \t\n").encode(),
    "indented": lambda text: text.replace("\n{", "\n  {").encode(),
    "upper-case": lambda text: text.replace('"read"', '"READ"').replace('"ok"', '"Ok"').encode(),
    "nulls": lambda text: text.replace("}\n", ',"at":null,"manual":null,"extra":1}\n').encode(),
}


@pytest.mark.parametrize("text", [INCIDENT, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, saving):
    clean = specaudit.audit(saved(tmp_path, text))
    other = specaudit.audit(saved(tmp_path, SAVINGS[saving](text)))
    assert clean.findings
    assert (other.findings, other.errors, other.summary) == (clean.findings, [], clean.summary)


def each(form):
    return lambda text: "".join(form(line) + "\n" for line in text.splitlines())


def docker(line):
    return json.dumps({"log": line + "\n", "stream": "stdout", "time": TIME})


def cloudwatch(text):
    events = [{"timestamp": 1, "message": line} for line in text.splitlines()]
    return json.dumps({"events": events, "searchedLogStreams": [], "nextToken": "f/1"}, indent=4)


def csv_row(line):
    return '1,"{}\n"'.format(line.replace('"', '""'))


def values(text):
    return list(map(json.loads, text.splitlines()))


TIME = "2030-01-31T09:30:00.123456789Z"
LINE_BY_LINE = {
    "docker": each(docker),
    "docker compose": each("orders-1  | {}".format),
    "in colour": each("\x1b[36morders-1  | \x1b[0m{}\x1b[0m".format),
    "logging": each("INFO:root:{}".format),
    "kubectl": each(f"[pod/orders-7d9/app] {TIME} {{}}".format),
    "containerd": each(f"{TIME} stdout F {{}}".format),
    "aws logs tail": each(f"{TIME} 2030/01/31/[$LATEST]3fa8 {{}}".format),
    "cloudwatch lines": each(lambda line: json.dumps({"@timestamp": TIME, "@message": line})),
    "google cloud": each(lambda line: json.dumps({"jsonPayload": json.loads(line)})),
    "array of lines": lambda text: "[" + ",\n".join(text.splitlines()) + "]",
}
SPREAD = {
    "array": lambda text: json.dumps(values(text)),
    "pretty array": lambda text: json.dumps(values(text), indent=2),
    "run together": lambda text: "".join(text.splitlines()),
    "jq .": each(lambda line: json.dumps(json.loads(line), indent=2)),
    "events": lambda text: json.dumps({"run": 7, "events": values(text)}, indent=1),
    "cloudwatch": cloudwatch,
    "cloudwatch csv": lambda text: "timestamp,message\n" + each(csv_row)(text),
}


@pytest.mark.parametrize("text", [INCIDENT, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("wrapper", [*LINE_BY_LINE, *SPREAD])
def test_a_wrapped_journal_is_found_and_read(tmp_path, text, wrapper):
    clean = specaudit.audit(text.splitlines(True))
    saved(tmp_path, (LINE_BY_LINE | SPREAD)[wrapper](text), "run.log")
    audit = specaudit.audit(tmp_path)
    assert (audit.errors, audit.summary) == ([], clean.summary)
    assert [f.message for f in audit.findings] == [f.message for f in clean.findings]
    if wrapper in LINE_BY_LINE:
        assert [f.line for f in audit.findings] == [f.line for f in clean.findings]


def test_an_event_that_is_spread_is_at_the_line_where_it_starts(tmp_path):
    text = SPREAD["pretty array"](INCIDENT)
    [(number, _)] = found(saved(tmp_path, text))
    assert text.splitlines()[number - 1 : number + 1] == ["  {", '    "type": "read",']


def test_a_long_line_that_a_container_cut_in_pieces(tmp_path):
    note = json.dumps(line("note", text="x" * 20_000))
    first, rest = note[:16384], note[16384:]
    logs = (
        each(docker)(INCIDENT) + json.dumps({"log": first}) + "\n" + docker(rest),
        LINE_BY_LINE["containerd"](INCIDENT) + f"{TIME} stdout P {first}\n{TIME} stdout F {rest}",
    )
    assert [found(saved(tmp_path, log)) for log in logs] == [[(4, "aborted-read")]] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SPREAD["pretty array"](INCIDENT)[:-1], "cut short"),
        (SPREAD["array"](INCIDENT)[:-9], "cut short"),
        (LINE_BY_LINE["docker"]("Starting\n" + INCIDENT + "Done"), "docker, kubectl"),
        (LINE_BY_LINE["kubectl"]("Starting\n" + INCIDENT + "Done"), "2 lines of other output"),
    ],
    ids=range(4),
)
def test_what_else_a_wrapper_holds_gets_one_message(tmp_path, text, cause):
    audit = specaudit.audit(saved(tmp_path, text))
    assert [cause in error.message for error in audit.errors] == [True]
    assert "aborted-read" in [finding.rule for finding in audit.findings]


def test_blank_lines_keep_their_numbers(tmp_path):
    assert found(saved(tmp_path, "\n" + INCIDENT.replace("\n", "\n\n"))) == [(8, "aborted-read")]


def test_unicode_line_separators_inside_text_end_no_line(tmp_path):
    text = INCIDENT.replace("B builds", "B\u2028builds\x85")
    assert found(saved(tmp_path, text)) == [(4, "aborted-read")]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("cut \ud83d", "cut \ufffd"),
        ("\ude00 \U0001f600", "\ufffd \U0001f600"),
        ("\\ud83d\ud83d", "\\ud83d\ufffd"),
    ],
    ids=range(3),
)
def test_text_cut_in_the_middle_of_an_emoji(text, read):
    [note] = specaudit.audit([json.dumps(line("note", text=text))]).audited[0].graph.steps
    assert note.text == read


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".zst", zstd.compress)])
class TestArchives:
    def test_whole_even_in_several_parts(self, tmp_path, suffix, pack):
        parts = pack(INCIDENT[:200].encode()) + pack(INCIDENT[200:].encode())
        saved(tmp_path, parts, f"run.jsonl{suffix}")
        assert found(tmp_path) == [(4, "aborted-read")]

    def test_what_precedes_a_cut_is_audited(self, tmp_path, suffix, pack):
        packed = pack(INCIDENT.encode()) + pack(LARGE.encode())[:40]
        audit = specaudit.audit(saved(tmp_path, packed, f"run.jsonl{suffix}"))
        assert [finding.rule for finding in audit.findings] == ["aborted-read"]
        assert "cut short" in audit.errors[-1].message

    def test_the_content_counts_and_not_the_name(self, tmp_path, suffix, pack):
        assert found(saved(tmp_path, INCIDENT, f"plain.jsonl{suffix}")) == [(4, "aborted-read")]
        assert found(saved(tmp_path, pack(INCIDENT.encode()))) == [(4, "aborted-read")]

    @pytest.mark.slow
    def test_an_endless_line_is_refused(self, tmp_path, suffix, pack):
        bomb = pack(b"x" * (1 << 20)) * 4000
        path = saved(tmp_path, pack(INCIDENT.encode()) + bomb, f"run.jsonl{suffix}")
        result = run("check", path, preexec_fn=_cap_memory)
        assert result.returncode == 2
        assert "run.jsonl" + suffix + ":11: the line is longer than the limit" in result.stdout
        assert "aborted-read" in result.stdout


def _cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))


@pytest.mark.slow
def test_a_line_just_within_the_limit_is_read(tmp_path):
    note = json.dumps(line("note", text=""))
    padded = note.replace('""', f'"{"x" * (MAX_LINE_LENGTH - len(note))}"')
    assert found(saved(tmp_path, INCIDENT + padded + "\n")) == [(4, "aborted-read")]


@pytest.mark.parametrize("before", [INCIDENT, LARGE], ids=["small", "large"])
def test_nesting_of_json(tmp_path, before):
    def nested(depth):
        return f'{before}{{"type":"note","x":{"[" * (depth - 1)}{"]" * (depth - 1)}}}\n'

    assert errors(saved(tmp_path, nested(MAX_JSON_DEPTH))) == []
    assert errors(saved(tmp_path, before + json.dumps(line("note", text='\\"[' * 900)))) == []
    for text in (nested(MAX_JSON_DEPTH + 1), nested(200_000), before + "[" * 400):
        [(number, message)] = errors(saved(tmp_path, text))
        assert number == before.count("\n") + 1
        assert "nested deeper" in message or "cut short" in message


@pytest.mark.slow
def test_nesting_of_forks():
    forks = [line("fork", unit=0, branches=[0], speculative=False)]
    forks += [
        line("fork", unit=n, branches=[n], parent=n - 1) for n in range(1, MAX_FORK_DEPTH + 9)
    ]
    [(number, message)] = errors(forks, select=["lost-update"])
    assert number == MAX_FORK_DEPTH + 1
    assert "nested deeper" in message


def test_a_number_stands_for_its_digits():
    def reading(written, seen):
        return found(
            [
                '{"type":"fork","unit":7,"branches":[1,2.50]}',
                f'{{"type":"write","unit":"7","branch":1,"resource":3,"version":{written}}}',
                f'{{"type":"read","branch":"2.50","resource":"3","version":{seen}}}',
                '{"type":"rollback","branch":"1","restored":{"3":0}}',
                '{"type":"merge","unit":7,"winners":[2.50]}',
            ]
        )

    for digits in ("12", "1.10", "2.0", "1e3", "-4", "123456789012345678901234567890"):
        assert reading(digits, f'"{digits}"') == [(3, "aborted-read")]
    assert reading("1.10", "1.1") == []


@pytest.mark.parametrize(
    "ts",
    [
        1772442002,
        1772442002.0,
        1772442002_000,
        1772442002_000_000,
        1772442002_000_000_000,
        "1772442002",
        "2026-03-02T09:00:02Z",
        "2026-03-02t09:00:02z",
        "2026-03-02T09:00:02",
        "2026-03-02 09:00:02",
        "2026-03-02 09:00:02 UTC",
        "2026-03-02 09:00:02,000",
        "2026-03-02T09:00:02.000000000Z",
        "2026-03-02T10:00:02+01:00",
        "2026-03-02T04:00:02-0500",
        "20260302T090002Z",
    ],
)
@pytest.mark.parametrize("padding", [0, 300], ids=["recent", "packed"])
def test_every_spelling_of_a_time(ts, padding):
    [finding] = specaudit.audit(
        [
            FORK | {"ts": "2026-03-02T09:00:00Z"},
            line("write", branch="B", resource="x"),
            line("read", branch="A", resource="x", ts=ts),
            line("rollback", branch="B"),
            MERGE,
            *[line("note")] * padding,
        ]
    ).findings
    assert finding.rederive[0].seconds == 2


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"type":"note","text":"to', "cut short"),
        ('{"type":"note"},', "no comma"),
        ('{"type":"note","cost":NaN}', "no NaN"),
        ("# a remark", "no comments"),
        ("[1]", "expected a JSON object"),
        ({"event": "note"}, "is 'event' meant to be it?"),
        (line("writ", resource="x"), "did you mean 'write'?"),
        (line("write"), "needs the field 'resource'"),
        (line("write", resource=None), "needs the field 'resource'"),
        (line("write", resource=["x"]), "'resource' is mistyped"),
        (line("write", resource="x", version=True), "'version' is mistyped"),
        (line("merge", unit="u", winners="A"), "'winners' is mistyped"),
        (line("effect", effect="e"), "'intent' or 'args'"),
        (line("effect", effect="e", intent="i", outcome="fine"), "use ok, failed, unknown"),
        (line("register", effect="e", class_="safe"), "use pure, deferred"),
        (line("register", effect="e", class_="idempotent", key_ttl=-1), "'key_ttl'"),
        (line("note", ts="yesterday"), "ISO 8601"),
        (line("note", branch="C"), "no earlier fork made a branch 'C'"),
        (line("note", unit="v"), "no earlier fork made the unit 'v'"),
        (line("merge", unit="u", winners=["C"]), "'C' in the unit 'u'"),
        (line("compensate", of="e1"), "no earlier effect line has the id 'e1'"),
        (line("result", of="e1", outcome="ok"), "has the id 'e1'"),
        (line("fork", unit="v", branches=["x"], parent="C"), "parent: no earlier fork"),
        (line("fork", unit="u", branches=["x"], parent="A"), "which is not lost"),
        (line("rollback", branch="A", restored={"ws/": "v1"}), "it takes null"),
        (line("write", resource="x", branch_id="A"), "'branch_id' should be named 'branch'"),
        (line("write", resource="x", Branch="A"), "'Branch' should be named 'branch'"),
        (line("write", resource="x", brnach="A"), "'brnach' should be named 'branch'"),
        (line("note", merge_unit_id="u"), "should be named 'unit'"),
        (line("merge", unit="u", winner="A"), "should be named 'winners'"),
        (line("effect", effect="e", intent="i", status="failed"), "should be named 'outcome'"),
        (line("effect", effect="e", intent="i", idempotencyKey="k"), "should be named 'key'"),
        (line("effect", effect="e", intent="i", reciept="r"), "should be named 'receipt'"),
    ],
)
def test_a_bad_line_is_named_and_skipped(bad, cause):
    audit = specaudit.audit([FORK, bad, line("write", branch="B", resource="y"), MERGE])
    [error] = audit.errors
    assert error.line == 2
    assert cause in error.message
    assert [(finding.line, finding.rule) for finding in audit.findings] == [(3, "leaked-write")]
    assert audit.verdict == "error"


def test_another_spelling_beside_the_right_one_is_just_an_extra_field():
    assert found([line("effect", effect="e", intent="i", outcome="ok", status=200, score=1)]) == []


@pytest.mark.parametrize("good", [0, 5, 200, 9000])
@pytest.mark.parametrize("own", [{}, {"level": "info"}, {"branch_id": "A"}], ids=str)
def test_a_misnamed_field_is_caught_however_late(tmp_path, good, own):
    write = line("write", resource="x")
    events = [FORK, *[write | {"branch": "A"} | own] * good, write | {"branch_id": "B"}, MERGE]
    [(number, message)] = errors(write_journal(tmp_path / "run.jsonl", events))
    assert (number, "should be named 'branch'" in message) == (good + 2, True)


@pytest.mark.parametrize("name", ["agent", "worker"])
@pytest.mark.parametrize("before", ["", LARGE], ids=["first", "late"])
def test_a_field_that_holds_the_names_of_branches_that_never_act(tmp_path, name, before):
    calls = [line("effect", effect="mail", intent=branch) | {name: branch} for branch in "AB"]
    text = before + "".join(json.dumps(event) + "\n" for event in [FORK, *calls, MERGE])
    [(number, message)] = errors(saved(tmp_path, text))
    assert (number, f"{name!r} names its branch 'A'" in message) == (before.count("\n") + 2, True)


def test_a_nested_field_that_holds_the_names_of_branches_that_never_act():
    calls = [line("effect", effect="mail", intent=name, context={"agent": name}) for name in "AB"]
    [(_, message)] = errors([FORK, *calls, MERGE])
    assert "'context.agent' names its branch 'A'" in message


def test_the_trunk_may_name_a_branch_in_a_field_of_its_own():
    send = line("effect", effect="mail", intent="i", chosen="A")
    assert errors([FORK, line("note", best="A"), MERGE, send]) == []
    assert errors([FORK, line("note", branch="B"), send, MERGE]) == []


@pytest.mark.parametrize(
    "event",
    [
        line("write", resource="x", status="done"),
        line("write", resource="x", outcome="success"),
        line("effect", effect="e", intent="i", cause="a retry"),
        line("effect", effect="e", intent="i", causes=["a retry"]),
        line("note", **{'a "quoted"\\name': 1, "": 2, "field0": 3}),
    ],
)
def test_a_field_that_was_the_writers_own_in_the_first_release_still_is(event):
    assert errors([FORK, event, event, MERGE]) == []


HABITS = [
    {"type": "EFFECT"},
    {"type": " Effect"},
    {"intent": 7, "key": -1, "id": 10**30},
    {"intent": 1.10},
    {"outcome": "OK"},
    {"outcome": "Failed "},
    {"outcome": "fine"},
    {"outcome": None},
    {"status": 200},
    {"status": None},
    {"ts": "2030-01-31 09:30:00,5"},
    {"ts": "2030-01-31T09:30:00.123456Z"},
    {"ts": "17.5"},
    {"ts": "soon"},
    {"ts": 17},
    {"args": {"n": 900.0}},
    {"key": True},
    {"effect": None},
    {"level": {"deep": [1]}},
    {"type": "fork", "unit": 1, "branches": [1, "2"]},
    {"type": "journal", "version": 1, "source": 3},
]


@pytest.mark.parametrize("seed", range(10))
def test_a_learned_habit_decodes_as_the_closer_look_does(seed):
    random = Random(seed)
    lines, expected = [], []
    for number in range(1, 400):
        event = line("effect", effect="e", intent="i")
        for habit in random.sample(HABITS, 2):
            event |= habit
        lines.append(json.dumps(event))
        with suppress(BadLineError):
            expected.append((number, decode(lines[-1])))
    assert list(Journal.from_events(lines)) == expected


def test_a_shared_branch_name_needs_its_unit():
    [(_, message)] = errors([FORK, FORK | {"unit": "v"}, line("note", branch="A")])
    assert "must name its unit" in message


def test_bytes_that_are_not_text_cost_only_their_line(tmp_path):
    path = saved(tmp_path, INCIDENT.encode() + '{"type":"note","text":"café"}\n'.encode("cp1252"))
    audit = specaudit.audit(path)
    assert [(error.line, "UTF-8" in error.message) for error in audit.errors] == [(11, True)]
    assert len(audit.findings) == 1


@pytest.mark.parametrize("before", ["", LARGE], ids=["first", "late"])
def test_a_later_format_is_refused(tmp_path, before):
    text = before + '{"type":"journal","version":2}\n{"type":"hologram"}\n'
    [(_, message)] = errors(saved(tmp_path, text))
    assert "format 2" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("\n\n", "empty"),
        (
            '{"type":"journal","version":1}\n{"type":"register","effect":"e","class":"pure"}',
            "nothing",
        ),
        ("a,b\n1,2\n" * 3000, "not a specaudit journal"),
        ('{"type":"user","message":"hi"}\n' * 50, "not a specaudit journal"),
        ('{"type":"note"}\n' * 3, "every event is a note"),
        (bytes(range(256)) * 50, "not a specaudit journal"),
    ],
    ids=range(7),
)
def test_a_file_with_nothing_to_audit_gets_one_message(tmp_path, content, cause):
    [(_, message)] = errors(saved(tmp_path, content))
    assert cause in message


def test_a_flood_of_errors_is_counted():
    listed = errors([FORK, *[line("write")] * (MAX_PROBLEMS + 5), MERGE])
    assert len(listed) == MAX_PROBLEMS + 1
    assert listed[-1] == (None, "5 more errors are not listed")


def test_a_folder_gives_each_journal_under_it_once(tmp_path):
    (tmp_path / "deep" / ".hidden").mkdir(parents=True)
    first = saved(tmp_path, INCIDENT, "a.JSONL")
    saved(tmp_path, gzip.compress(INCIDENT.encode()), "deep/.hidden/b.jsonl.gz")
    saved(tmp_path, "no journal", "notes.txt")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    audit = specaudit.audit([tmp_path, first])
    assert [os.path.basename(finding.file) for finding in audit.findings] == [
        "a.JSONL",
        "b.jsonl.gz",
    ]
    assert audit.errors == []


def test_a_missing_file_and_a_bare_folder_do_not_stop_the_others(tmp_path):
    audit = specaudit.audit(
        [tmp_path, tmp_path / "gone", SAMPLES / "incident-stale-override.jsonl"]
    )
    assert ["nothing to audit" in error.message for error in audit.errors] == [True, False]
    assert len(audit.findings) == 1


class TestTogether:
    def test_equal_times_go_by_type_and_a_line_without_one_follows_its_neighbour(self, tmp_path):
        write_journal(tmp_path / "a.jsonl", [line("read", branch="A", resource="x", ts=5), MERGE])
        write_journal(
            tmp_path / "b.jsonl",
            [line("write", branch="B", resource="x", ts=5000e-3), line("rollback", branch="B")],
        )
        write_journal(tmp_path / "c.jsonl", [FORK | {"ts": "1970-01-01T00:00:05Z"}])
        audit = specaudit.audit(tmp_path, together=True)
        [finding] = audit.findings
        assert audit.errors == []
        proof = [(os.path.basename(step.file), step.line) for step in finding.proof]
        assert proof == [("b.jsonl", 1), ("a.jsonl", 1), ("b.jsonl", 2)]

    @pytest.mark.slow
    def test_more_files_than_can_be_open_at_once(self, tmp_path):
        for name in range(400):
            fork = line("fork", unit="u", branches=[name], ts=0)
            write_journal(tmp_path / f"{name}.jsonl", [fork, line("rollback", branch=name, ts=1)])
        few = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
        assert run("check", tmp_path, "--together", preexec_fn=few).returncode == 0

    def test_an_error_names_its_own_file(self, tmp_path):
        write_journal(tmp_path / "a.jsonl", [FORK, MERGE])
        write_journal(tmp_path / "b.jsonl", [line("note", branch="Z", ts=1), line("wrong")])
        saved(tmp_path, "", "c.jsonl")
        audit = specaudit.audit(tmp_path, together=True)
        places = [os.path.basename(error.place) for error in audit.errors]
        assert places == ["b.jsonl:1", "b.jsonl:2", "c.jsonl"]

    def test_a_lone_part_says_how_to_join_it(self):
        [(_, message)] = errors([line("note", branch="A")])
        assert "--together" in message


@pytest.mark.parametrize("wrapper", ["docker", "docker compose", "google cloud"])
def test_a_slice_of_a_wrapped_log_may_begin_inside_a_line(tmp_path, wrapper):
    path = saved(tmp_path, LINE_BY_LINE[wrapper](INCIDENT)[40:])
    assert (errors(path, live="1s"), [number for number, _ in errors(path)]) == ([], [1])


def test_a_slice_of_nothing_but_a_torn_line_does_not_pass(tmp_path):
    assert errors(saved(tmp_path, '[{"type":"fork","un'), live="1s")
