"""The configuration, and what it does to the gate: rules, ignores, thresholds and requirements."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import specaudit
from tests.faulty_journals import check_json, clean, duplicate, hazard, leak
from tests.support import line, run, write_journal

pytestmark = pytest.mark.usefixtures("project")

TODAY = datetime.now(UTC).date()


def configure(text):
    Path("specaudit.toml").write_text(text, encoding="utf-8")


def ignore(*entries):
    configure("".join(f'[[ignore]]\nreason = "known"\n{entry}\n' for entry in entries))


def rules_found(**options):
    return {f.rule for f in specaudit.audit(duplicate() + hazard() + leak(), **options).findings}


def test_the_nearest_configuration_wins_and_an_explicit_one_overrides_it(monkeypatch):
    configure('select = ["leaked-write"]')
    Path("pyproject.toml").write_text('[tool.specaudit]\nselect = ["missing-key"]')
    Path("app").mkdir()
    monkeypatch.chdir("app")
    Path("pyproject.toml").write_text('[project]\nname = "app"')
    assert rules_found() == {"leaked-write"}
    assert rules_found(config="../pyproject.toml") == {"missing-key"}
    Path("pyproject.toml").write_text(
        '[[tool.specaudit.ignore]]\nrule = "key-scope"\nreason = "known"'
    )
    assert "missing-key" not in rules_found()


@pytest.mark.parametrize(
    "table",
    [
        "tool.spec-audit",
        "tool.spec_audit",
        "tool.SpecAudit",
        "tool.specaduit",
        "tool.spec-audit.effects.mail",
        "tools.specaudit",
        "Tool.specaudit",
        "specaudit",
        '"tool.specaudit"',
    ],
)
def test_a_table_that_was_meant_for_us_is_not_ignored(table):
    Path("pyproject.toml").write_text(f"[tool.ruff]\n[{table}]\nrequire_fork = true")
    with pytest.raises(specaudit.UsageError, match=r"name it \[tool.specaudit\]"):
        specaudit.audit(clean())


@pytest.mark.parametrize("name", ["spec-audit.toml", ".specaudit.toml", "specaudit.toml.txt"])
def test_nor_is_a_file(name):
    Path(name).write_text("require_fork = true")
    with pytest.raises(specaudit.UsageError, match=r"name it specaudit\.toml"):
        specaudit.audit(clean())


def test_other_tools_tables_are_left_alone():
    Path("pyproject.toml").write_text("[tool.pip-audit]\n[tool.spec]\n[tools.x]\n[project]")
    assert specaudit.audit(clean()).ok


def test_each_finding_goes_to_the_first_of_many_ignores_that_matches():
    entries = [f'effect = "mail-{number}*"\nrule = "duplicate-*"' for number in range(100, 0, -1)]
    ignore(*entries, 'effect = "items[0]"', 'effect = "mail-7"')
    names = ["mail-7", "mail-70", "mail-70b", "items[0]", "post"]
    audit = specaudit.audit([event for name in names for event in duplicate(name)])
    assert [finding.effect for finding in audit.findings] == ["post"]
    hidden = [[finding.effect for finding in each.findings] for each in audit.hidden]
    assert (hidden, len(audit.stale)) == ([names[1:3], names[:1], ["items[0]"]], 98)


@pytest.mark.slow
def test_flags_override_the_configured_rules():
    configure('ignore = ["key-scope"]')
    journal = write_journal(Path("run.jsonl"), duplicate() + hazard() + leak())
    for options, expected in [
        ((), {"leaked-write"}),
        (("--select", "missing-key"), {"missing-key"}),
        (("--ignore", "divergence,missing-key"), {"duplicate-effect"}),
    ]:
        assert {f["rule"] for f in check_json(journal, *options)[1]["findings"]} == expected


@pytest.mark.parametrize(
    "options",
    [("--select", "leaked"), ("--ignore", "leaked"), ("--select", ""), ("--fail-on", "never")],
)
@pytest.mark.slow
def test_a_choice_that_names_nothing_exits_2(options):
    assert run("check", write_journal(Path("run.jsonl"), clean()), *options).returncode == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('fail-on = "harm"', "did you mean 'fail_on'"),
        ('fail_on = "never"', "use harm or hazard"),
        ('[effects.x]\nclas = "pure"', r"\[effects.x\].*did you mean 'class'"),
        ('[effects.x]\nclass = "pure"\nrequire_fork = true', "belongs above the first table"),
        ('[[ignore]]\nrule = "lifecycle"', "needs the key 'reason'"),
        ('[[ignore]]\nrule = "lifecycle"\nreason = " "', "reason is blank"),
        ('[ignore]\nrule = "lifecycle"\nreason = "r"', "double brackets"),
        ('ignore = []\n[[ignore]]\nrule = "lifecycle"\nreason = "r"', "cannot share a file"),
    ],
)
def test_a_mistake_is_named(text, cause):
    configure(text)
    with pytest.raises(specaudit.UsageError, match=cause):
        specaudit.audit(clean())


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("", "too wide"),
        ('effect = "*"', "too wide"),
        ('rule = "*-*"\nunit = ["a", "?*"]', "too wide"),
        ("effect = []", "matches nothing"),
        ('rule = "leaked-rite"', "did you mean 'leaked-write'"),
        ('efect = "x"', "did you mean 'effect'"),
        ('effect = "x"\nexpires = "01/02/2030"', "year-month-day"),
    ],
)
def test_a_bad_ignore_is_refused_by_number(entry, cause):
    ignore('effect = "fine"', entry)
    with pytest.raises(specaudit.UsageError, match=rf"\[\[ignore\]\] 2: .*{cause}"):
        specaudit.audit(clean())


@pytest.mark.parametrize(
    ("entry", "hidden"),
    [
        ('rule = "key-scope"', {"duplicate-effect", "missing-key"}),
        ('rule = ["leaked-*", "missing-key"]', {"leaked-write", "missing-key"}),
        ('effect = "not*"', {"duplicate-effect"}),
        ('resource = "scratch/*"', {"leaked-write"}),
        ('unit = "order-*"', {"leaked-write", "missing-key"}),
        ('rule = "missing-key"\neffect = "notify"', set()),
        ('resource = "scratch"', set()),
        (f'effect = "notify"\nexpires = {TODAY + timedelta(1)}', {"duplicate-effect"}),
        (f'effect = "notify"\nexpires = "{TODAY - timedelta(1)}"', set()),
    ],
)
def test_an_ignore_hides_what_matches_all_of_it_or_else_is_named(entry, hidden):
    everything = rules_found()
    ignore(entry)
    audit = specaudit.audit(duplicate() + hazard() + leak())
    assert {finding.rule for finding in audit.findings} == everything - hidden
    assert (audit.hidden_count, len(audit.stale)) == (len(hidden), 0 if hidden else 1)


def test_an_ignore_is_not_stale_because_another_overlaps_it_or_its_rule_did_not_run():
    ignore('effect = "notify"', 'rule = "duplicate-effect"')
    assert specaudit.audit(duplicate()).stale == []
    assert specaudit.audit(clean(), select="lifecycle").stale == []


def test_nothing_hides_an_error():
    ignore('rule = "divergence"')
    assert specaudit.audit([*leak(), {"type": "oops"}], fail_on="harm").verdict == "error"


@pytest.mark.slow
def test_fail_on_harm_shows_hazards_and_fails_on_harm():
    configure('fail_on = "Harm"')
    journal = write_journal(Path("run.jsonl"), hazard())
    status, report = check_json(journal)
    assert (status, report["verdict"], len(report["findings"])) == (0, "pass", 1)
    assert check_json(journal, "--fail-on", "hazard")[0] == 1
    assert specaudit.audit(hazard() + leak()).verdict == "fail"


@pytest.mark.slow
def test_requirements_add_up_and_hold_over_all_the_files():
    configure('require_effects = ["search"]\nfail_on = "harm"')
    write_journal(Path("a.jsonl"), hazard("search"))
    write_journal(Path("b.jsonl"), hazard("notify"))
    assert check_json(".", "--require-effect", "notify,search", "--require-fork")[0] == 0
    status, report = check_json("b.jsonl", "--require-effect", "notify")
    assert (status, "'search' is never called" in report["errors"][0]["message"]) == (2, True)
    assert check_json("b.jsonl", "--partial")[0] == 0


def test_the_unit_that_an_adapter_wraps_each_run_in_is_no_fork():
    header = line("journal", version=1, source="langgraph")
    run_of_one = [line("fork", unit="t", branches=["t"]), line("merge", unit="t", winners=["t"])]
    assert specaudit.audit(run_of_one, require_fork=True).ok
    assert specaudit.audit([header, *run_of_one], require_fork=True).verdict == "error"
    assert specaudit.audit([header, *run_of_one, *clean()], require_fork=True).ok


def test_a_declaration_meets_no_requirement():
    events = [{"type": "register", "effect": "notify", "class": "pure"}, line("read", resource="x")]
    assert specaudit.audit(events).ok
    assert len(specaudit.audit(events, require_effects="notify", require_fork=True).errors) == 2
