"""Clauses of the format and the rules that neither the cases nor random journals pin down."""

import pytest

import specaudit
from specaudit.config import EffectPolicy
from specaudit.graph.listings import listing_sources, while_unsettled
from tests.shorthand import journal
from tests.support import found

MAIL = "register mail idempotent;"
HOLD = "register hold compensable compensator=free; register free idempotent;"


def rules(text):
    return [rule for _, rule in found(journal(text))]


@pytest.mark.parametrize(
    ("key", "args", "spells_it_out"),
    [
        ("job:red", "1", True),
        ("red:job", "1", True),
        ("x-red-x-job", "1", True),
        ("mail_red", "1", True),
        ("notice/red", "1", True),
        ("job:bred:red:reds", "1", True),
        ("job:redred:red", "1", True),
        ("job:bred", "1", False),
        ("job:reds", "1", False),
        ("job:red7", "1", False),
        ("9f-red-2c", "1", False),
        ("job:red", '{"colour":"red"}', False),
        ("job:red", '{"colour":"reddish"}', True),
    ],
)
def test_when_a_key_spells_out_its_branch(key, args, spells_it_out):
    text = (
        f"{MAIL} fork job red scope=s1; red effect mail notice key={key} args={args}; merge job red"
    )
    assert rules(text) == ["branch-scoped-key"] * spells_it_out


@pytest.mark.parametrize(
    ("lines", "settled"),
    [
        ("B compensate e id=e outcome=unknown; B result e failed", "undo"),
        ("A compensate e id=e outcome=unknown; B result e failed", "effect"),
        ("A compensate e id=e outcome=unknown; result e failed", "undo"),
        ("A compensate e id=e; B effect hold j key=j id=e; result e failed", "effect"),
        ("A compensate e id=e; B effect hold j key=j id=e; A result e failed", "undo"),
    ],
)
def test_a_result_means_its_own_branchs_latest_line_of_either_type(lines, settled):
    events = journal(f"{HOLD} fork u A,B; B effect hold i key=k id=e; {lines}")
    graph = specaudit.audit(events).audited[0].graph
    result = graph.steps[-1]
    assert result.of is (graph.undos if settled == "undo" else graph.attempts)[-1]
    assert (result.outcome, result.of.outcome) == ("failed", "failed")


def test_steps_keep_what_their_lines_said():
    events = journal(
        f"""register find pure; {MAIL} fork u A checkpoint=K0; A note text={"x" * 300}
        A defer find i; defer mail i unit=u
        A effect mail i id=e outcome=unknown; A result e ok receipt=r"""
    )
    fork, note, pure, deferral, attempt, result = specaudit.audit(events).audited[0].graph.steps
    [branch] = fork.branches
    assert (fork.checkpoint, note.text) == ("K0", "x" * 200)
    assert (pure.position, pure.branch, pure.unit, pure.label) == (5, branch, fork.unit, "i")
    assert (deferral.branch.name, deferral.unit) == ("trunk", fork.unit)
    assert (result.branch, result.receipt, attempt.receipt) == (branch, "r", "r")


def test_repeats_are_counted_for_each_effect_apart():
    calls = "A effect mail args=1; A effect mail args=1; B effect post args=1; B effect post args=1"
    classes = (
        "register mail irreversible repeatable=true; register post irreversible repeatable=true"
    )
    assert rules(f"{classes}; fork u A,B speculative=false; {calls}; merge u A,B") == []


@pytest.mark.parametrize(
    ("first", "second", "duplicates"),
    [("ts=0", "ts=5", 0), ("ts=0", "ts=5.1", 1), ("", "ts=9", 0), ("ts=0", "", 0)],
)
@pytest.mark.parametrize("ttl_at_first", ["key_ttl=5", ""])
def test_a_key_expires_only_where_that_is_known(ttl_at_first, first, second, duplicates):
    text = (
        f"register mail idempotent {ttl_at_first}; effect mail i key=k {first};"
        f"register mail idempotent key_ttl=5; effect mail i key=k {second}"
    )
    assert rules(text) == ["duplicate-effect"] * duplicates


def test_a_unit_may_move_once_an_ancestor_of_its_parent_is_lost():
    text = "fork u A,B; fork v x parent=A; fork w y parent=x; rollback A; fork w y parent=B"
    assert rules(f"{text}; merge w y; merge u B") == []


def test_a_collision_names_just_the_args_that_differ():
    one, other = '{"a":1,"b":null,"c":1}', '{"a":1,"c":2,"d":null}'
    text = f"{MAIL} effect mail i key=k args={one}; effect mail i key=k args={other}"
    assert "other args (b, c and d)" in specaudit.audit(journal(text)).findings[0].message


def test_lost_updates_of_one_resource_share_a_cause_and_tell_namesakes_apart():
    text = "fork u A; fork v A; u/A read x; v/A read x; u/A write x; v/A write x; u/A write x"
    first, second = specaudit.audit(journal(text), select="lost-update").findings
    assert first.message.startswith("A of v may have overwritten A of u's write")
    assert first.block == second.block


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fast note", "a branch 'fast'; if another file has the fork, give --together"),
        ("note unit=job", "the unit 'job'; if another file has the fork, give --together"),
        ("fork job-1 fast; note unit=job1", "the unit 'job1' (did you mean 'job-1'?)"),
        ("fork job fast; fats note", "a branch 'fats' (did you mean 'fast'?)"),
        ("fork job fast; fork j slow; job/slow note", "a branch 'slow' in the unit 'job'"),
        (
            "fork job fast; job/fasts note",
            "a branch 'fasts' in the unit 'job' (did you mean 'fast'?)",
        ),
    ],
)
def test_an_unknown_name_is_explained(text, message):
    [error] = specaudit.audit(journal(text)).errors
    assert error.message == f"no earlier fork made {message}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (  # a stated scope is lent, though there is no fork
            f"{MAIL} effect mail i key=a scope=s; effect mail i key=b",
            ["unstable-key", "duplicate-effect"],
        ),
        (  # equal args mean one intent only for one effect
            "register a irreversible once_per=history; register b irreversible once_per=history;"
            "effect a args=1; effect b args=1",
            [],
        ),
        (  # a null outcome is ok
            f"{HOLD} fork u A; A effect hold i key=k id=e outcome=null; merge u;"
            "compensate e outcome=null",
            [],
        ),
        ("register find pure keyless=true; effect find i", []),
        (  # a wiped write that a later rollback brings back
            'fork u A,B,C; A write x 1; rollback B restored={"x":null}; C write x 2;'
            'rollback C restored={"x":"1"}; C write x 3; merge u A',
            ["leaked-write"],
        ),
        (  # the later side saw the earlier write's version, through a loser's equal write
            "fork u A,B,L; A write x 1; L write x 1; B read x 1; rollback L; B write x 2;"
            "merge u A,B",
            [],
        ),
    ],
)
def test_corner(text, expected):
    assert rules(text) == expected


@pytest.mark.parametrize("order", ["A B", "B A"])
def test_an_undo_is_certain_harm_if_any_holder_is_a_survivor(order):
    holds = ";".join(f"{name} effect hold i key=k scope=s" for name in order.split())
    text = f"{HOLD} fork u A,L; fork v B; L effect hold i key=k scope=s id=e; {holds}; merge u A"
    [finding] = specaudit.audit(journal(f"{text}; L compensate e"), select="undone-winner").findings
    assert finding.certain
    assert "that A still relies on" in finding.message


def test_a_failed_call_hides_nothing_that_is_in_doubt_after_it():
    [finding] = specaudit.audit(
        journal("fork u A; A effect e i outcome=failed; A write x"), select="lifecycle"
    ).findings
    assert finding.message.endswith("in doubt: a write to x")


def test_a_keyless_effect_needs_args():
    [error] = specaudit.audit(journal("register e idempotent keyless=true; effect e i")).errors
    assert error.message == "'e' is keyless, so the line needs the field 'args'"


def test_a_pure_call_keeps_its_intent():
    [call] = specaudit.audit(journal("register e pure; effect e i")).audited[0].graph.steps
    assert call.label == "i"


def test_a_configured_class_drops_the_rest_of_the_journals_declaration():
    config = specaudit.Config(
        effects={"e": EffectPolicy(effect_class=specaudit.EffectClass.IDEMPOTENT)}
    )
    text = "register e idempotent keyless=true; fork u A; A effect e i args=1; merge u A"
    assert found(journal(text), config=config) == [(3, "missing-key")]


def test_a_folder_is_reset_again_after_a_reset_that_spared_one_file():
    text = """fork u A,B; A write d/x 1; A write d/y 1; rollback A restored={"d/":null,"d/x":"1"}
    rollback B restored={"d/":null}"""
    assert rules(text) == []


def test_findings_of_one_cause_are_grouped_and_tell_namesakes_apart():
    text = """fork u A; fork v A; u/A write x; u/A write y; u/A effect a i; u/A effect b i
    rollback A unit=v restored={"x":null,"y":null}; merge u A"""
    x, y, a, b = specaudit.audit(journal(text)).findings
    assert x.message.startswith("the rollback of A of v wiped A of u's write to x")
    assert x.block == y.block != a.block == b.block


def test_a_lost_ancestor_is_told_from_its_namesake():
    text = "fork u A; fork v A parent=A; v/A write x; merge u"
    [finding] = specaudit.audit(journal(text)).findings
    assert finding.message.startswith("A was lost with its ancestor A of u,")
    assert finding.related[0].role == "A of u loses here"


def test_a_dropped_effects_proof_has_no_other_deferral_for_an_attempt():
    text = "register mail deferred; defer mail i; defer mail i"
    assert [finding.related for finding in specaudit.audit(journal(text)).findings] == [(), ()]


def test_listings_of_two_folders_see_their_own_writes_and_a_rewound_winners():
    text = "fork u A; A write d/x; A write e/x; merge u A; read d/; read e/; rollback A"
    graph = specaudit.audit(journal(text)).audited[0].graph
    seen = listing_sources(graph, while_unsettled)
    assert [(listing.name, [w.position for w in writes]) for listing, writes in seen] == [
        ("d/", [2]),
        ("e/", [3]),
    ]


def test_an_aged_key_is_found_though_the_journal_is_not_in_order_of_time():
    pay = {"type": "effect", "effect": "charge", "intent": "pay", "key": "o7"}
    journal = [
        {"type": "register", "effect": "charge", "class": "idempotent"},
        pay | {"outcome": "unknown", "ts": 0},
        pay | {"ts": 259_200},
        pay | {"intent": "tip", "key": "o8", "ts": 5},  # from another worker's log, appended
    ]
    assert [finding.rule for finding in specaudit.audit(journal).findings] == ["aged-key"]


def test_a_call_that_names_the_one_it_repeats():
    again = 'effect mail j args=1 cause={"repeats":"e"}'
    assert rules(f"effect mail i args=1 id=e; {again}") == ["repeated-effect"]


def test_a_compensator_that_is_registered_after_its_effect_was_used_counts_from_then_on():
    early = "register hold compensable compensator=free; effect hold i key=i"
    late = "fork u A; A effect hold j key=j; merge u A"
    assert rules(f"{early}; {late}") == ["unsafe-compensator"]
    assert rules(f"{early}; register free idempotent; {late}") == []


def test_a_rollback_may_spell_what_it_restored_with_dots():
    text = 'fork u A,B; B write x; B write y; rollback B restored={"./x":null}; merge u A'
    assert found(journal(text)) == [(3, "leaked-write")]


def test_a_judge_may_list_the_drafts_that_it_reads():
    drafts = "fork u A,B; A write d/a; B write d/b; read d/"
    assert rules(f"{drafts}; read d/a; read d/b; merge u A; rollback B") == []
    assert rules(f"{drafts}; merge u A; rollback B") == ["aborted-read"]


def test_to_overwrite_a_write_that_was_wiped_before_the_read_is_no_lost_update():
    wiped = 'fork u A,B; write x 1; rollback B restored={"x":null}'
    assert rules(f"{wiped}; A read x 0; A write x 2; merge u A") == ["lost-write"]


def test_a_slice_waits_for_a_retry_outside_any_unit():
    tries = f"{MAIL} note ts=0; effect mail i key=k outcome=unknown ts=100"
    again = "effect mail i key=l outcome=unknown ts=130"
    for end, expected in [(190, True), (191, False)]:
        text = f"{tries}; {again}; note ts={end}"
        assert specaudit.audit(journal(text), live=60).ok is expected
    busy = f"{tries}; {again}; effect mail i key=l outcome=unknown ts=185; note ts=200"
    assert specaudit.audit(journal(busy), live=60)
