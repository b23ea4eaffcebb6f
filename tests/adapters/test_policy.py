"""Each key of the policy, on real calls."""

import pytest
from langchain_core.tools import StructuredTool

import specaudit
from tests.adapters.agents import THREAD, approval, chain
from tests.adapters.patterns import EMPTY, resumed
from tests.adapters.support import RateLimitedError, audit, errors, rules

HOLDS = """
[effects.reserve]
class = "compensable"
compensator = "release"
[effects.release]
class = "idempotent"
keyless = true
[speculation.n0]
winner = "{state.winner}"
"""


def call(name, result="ok", then=None, **args):
    """Call a tool of this name, which returns or raises `result`."""

    def act(**_):
        if then:
            then()
        if isinstance(result, Exception):
            raise result
        return result

    schema = {"type": "object", "properties": {arg: {} for arg in args}}
    try:
        StructuredTool(name=name, description="Act.", args_schema=schema, func=act).invoke(args)
    except (RateLimitedError, OSError):
        return


def checked(policy, *nodes, resume=False):
    graph = chain(*(lambda _, node=node: (node() and {}) or {"winner": None} for node in nodes))
    with specaudit.record("run.jsonl"):
        resumed(graph) if resume else graph.invoke(EMPTY, THREAD)
    return audit("run.jsonl", "langgraph", policy)


def table(*lines, name="send", effect_class="irreversible"):
    return "\n".join([f"[effects.{name}]", f'class = "{effect_class}"', *lines, ""])


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        ([], 0),
        (['identity = ["mail.to"]'], 1),
        (['ignore_args = ["note"]'], 1),
        (["identity = []"], 1),
    ],
)
def test_identity(lines, found):
    notes = iter("ab")
    node = lambda: [call("send", mail={"to": "x"}, note=next(notes)), approval()]  # noqa: E731
    (finding,) = checked(table(*lines), node, resume=True).findings
    assert finding.certain == found  # with no help, it is only inferred to be the same mail


@pytest.mark.parametrize(
    ("keys", "expected"), [("aa", {}), ("ab", {"unstable-key": 1, "duplicate-effect": 1})]
)
def test_a_fresh_key_does_not_make_a_call_another(keys, expected):
    keys, policy = iter(keys), table('key = "{args.token}"', effect_class="idempotent")
    result = checked(
        policy, lambda: [call("send", to="x", token=next(keys)), approval()], resume=True
    )
    assert rules(result) == expected


@pytest.mark.parametrize(("to", "expected"), [("x", {}), ("y", {"key-collision": 1})])
def test_a_key_used_again_in_a_later_step(to, expected):
    policy = table('key = "{args.key}"', effect_class="idempotent")
    nodes = (lambda: call("send", to="x", key="k"), lambda: call("send", to=to, key="k"))
    assert rules(checked(policy, *nodes)) == expected


def test_once_per_history_spans_threads():
    policy = table('identity = ["order"]', 'once_per = "history"')
    checked(policy, lambda: call("send", order=1))
    assert rules(checked(policy, lambda: call("send", order="1"))) == {"duplicate-effect": 1}


@pytest.mark.parametrize(
    ("failed_on", "error", "found"),
    [
        ("[]", RateLimitedError(), 1),
        ("[429]", RateLimitedError(), 0),
        ('["4xx"]', RateLimitedError(), 0),
        ('["5xx"]', RateLimitedError(), 1),
        ('["ConnectionError"]', ConnectionRefusedError(), 0),
        ('["ConnectionRefusedError"]', ConnectionResetError(), 1),
        ('["requests.ConnectionError"]', ConnectionError(), 1),
    ],
)
def test_failed_on(failed_on, error, found):
    result = checked(table(f"failed_on = {failed_on}"), lambda: [call("send", error), call("send")])
    assert len(result.findings) == found


@pytest.mark.parametrize(
    ("lines", "certainty"),
    [([], [False]), (['interrupts = "before"'], []), (['interrupts = "after"'], [True])],
)
def test_interrupts(lines, certainty):
    result = checked(table(*lines), lambda: call("send", then=approval), resume=True)
    assert [finding.certain for finding in result.findings] == certainty


def test_same_as():
    policy = table('identity = ["order"]') + '[effects.resend]\nsame_as = "send"\nidentity = ["id"]'
    result = checked(policy, lambda: [call("send", OSError(), order=1), call("resend", id=1)])
    assert [(finding.rule, finding.effect) for finding in result.findings] == [
        ("duplicate-effect", "send")
    ]


@pytest.mark.parametrize(("receipts", "expected"), [("11", {}), ("12", {"duplicate-effect": 1})])
def test_receipts_show_whether_a_key_was_honoured(receipts, expected):
    receipts = iter(receipts)
    policy = table('key = "{thread_id}"', 'receipt = "{result.id}"', effect_class="idempotent")
    node = lambda: [call("send", f'{{"id": {next(receipts)}}}'), approval()]  # noqa: E731
    result = checked(policy, node, resume=True)
    assert rules(result) == expected
    assert any("asserts" in spot for spot in result.summary.blind_spots)


@pytest.mark.parametrize(
    ("undo", "undone"),
    [
        ({"seat": "1A"}, "1A"),
        ({"hold": "h2"}, "2B"),
        ({"which": "1A"}, "1A"),
        ({"seat": "9Z"}, None),
    ],
)
def test_an_undo_finds_its_call_by_args_or_by_the_id_that_it_returned(undo, undone):
    def holds():
        call("reserve", {"hold_id": "h1"}, seat="1A")
        call("reserve", {"hold_id": "h2"}, seat="2B")

    policy = HOLDS.replace("compensator", 'identity = ["seat"]\ncompensator')
    result = checked(policy, holds, lambda: call("release", **undo))
    left = [f.message for f in result.findings if f.rule == "missing-compensation"]
    assert [seat for seat in ("1A", "2B") if seat not in str(left)] == [undone] * bool(undone)


def test_a_hold_and_its_release_that_both_run_again_pass():
    node = lambda: [call("reserve", seat="1A"), call("release", seat="1A"), approval()]  # noqa: E731
    assert rules(checked(HOLDS.partition("[spec")[0], node, resume=True)) == {}


def test_tools_that_read_and_write():
    policy = """
    [effects.put]
    writes = "kv/{args.key}"
    version = "{args.value}"
    [effects.get]
    reads = "kv/{args.key}"
    version = "{result}"
    [speculation.n0]
    winner = "{state.winner}"
    """
    long = '{"text": "%s"}' % ("x" * 2000)
    nodes = (lambda: call("put", key="k", value=long), lambda: call("get", long, key="k"))
    assert rules(checked(policy, *nodes)) == {"aborted-read": 1, "leaked-write": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('key = "{args.kye}"', "args has no 'kye' (it has key)"),
        ('receipt = "{result.id}"', "result has no 'id'"),
        ('identity = ["order"]', "cannot tell which calls of 'send' are the same"),
    ],
)
def test_a_template_that_does_not_resolve_is_one_error(line, message):
    result = checked(table(line), lambda: [call("send", key=1), call("send", key=2)])
    assert message in errors(result)
    assert len(result.errors) == 1


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (table('key = "args.key"'), "the same for every call"),
        (table('key = "{args.key"'), "brace"),
        (table('version = "{result}"'), "needs writes or reads"),
        ('[effects.a]\nsame_as = "b"', "needs an .effects. table"),
        ('[speculation.a]\nwinner = "first"', "first-completed"),
    ],
)
def test_a_policy_that_makes_no_sense_is_refused(policy, message):
    with pytest.raises(specaudit.UsageError, match=message):
        audit("run.jsonl", "langgraph", policy)


def test_a_version_does_not_show_the_value_that_was_written():
    policy = '[effects.put]\nwrites = "kv/{args.key}"\nversion = "{args.value}"\n'
    policy += '[speculation.n0]\nwinner = "{state.winner}"'
    result = checked(policy, lambda: call("put", key="k", value="private"), lambda: None)
    assert rules(result) == {"leaked-write": 1}
    assert "private" not in repr(result.findings)
