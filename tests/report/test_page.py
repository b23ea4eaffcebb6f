"""The HTML report, in a real browser."""

import json
import re

import pytest

from specaudit.rules import RULES
from tests.incidents import (
    CATALOGUE,
    DUPLICATE_NOTICE,
    STALE_OVERRIDE,
    command,
    fork,
    merge,
    read,
    rollback,
    send,
    write,
)
from tests.support import CASES, ROOT, SAMPLES, line, write_journal

pytestmark = pytest.mark.slow


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the report of these paths. No page may ask for anything else, or raise an error."""
    report = tmp_path / "report.html"
    page = browser.new_page(viewport={"width": 1440, "height": 860})
    trouble = []
    page.on("request", lambda r: r.url.startswith(report.as_uri()) or trouble.append(r.url))
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))  # as from a blocked request
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))

    def open_report(*args, anchor=""):
        page.goto("about:blank")
        command("check", *args, "--format", "html", "-o", report)
        page.goto(report.as_uri() + anchor)
        return page

    yield open_report
    page.close()
    assert trouble == []


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def content_of(tmp_path, journal, *options):
    status, out, _ = command(
        "check", write_journal(tmp_path / "run.jsonl", journal), "--format", "html", *options
    )
    assert status != 2
    return len(out.encode()), json.loads(re.search(r'application/json">(.*?)</script>', out)[1])


def test_the_picture_of_a_stale_read(visit):
    page = visit(STALE_OVERRIDE)
    assert texts(page, ".head") == ["trunk main line", "A ✕ lost", "B ✓ kept", "C ✓ kept"]
    assert texts(page, ".card.fault .act") == ["reads scratch/config.override = v2"]
    assert sorted(page.locator(".label").all_text_contents()) == ["read by B", "read by C"]
    assert texts(page, ".card.tainted .role") == ["so C must be re-derived too"]
    fault = page.locator(".card.fault").bounding_box()
    tip = page.locator(".tip.fault").bounding_box()
    assert fault["x"] < tip["x"] < fault["x"] + fault["width"]
    assert abs(tip["y"] + tip["height"] - fault["y"]) < 2


def test_it_opens_on_the_worst_finding_and_a_click_shows_anothers_lines(visit):
    page = visit(DUPLICATE_NOTICE)
    assert texts(page, "#headline a") == ["duplicate-effect"]
    assert texts(page, ".steps small") == ["line 5", "line 6", "line 8"]
    assert texts(page, "mark") == ["A", "B"]
    page.locator("#list a", has_text="unsafe-compensator").click()
    page.locator("#headline", has_text="unsafe-compensator").wait_for()
    assert "#unsafe-compensator-5-" in page.url
    assert texts(page, ".steps small") == ["line 5"]
    assert page.locator(".card.fault").get_attribute("title").startswith("line 5: A effect notify")


def test_links_keys_and_filters(visit):
    page = visit(DUPLICATE_NOTICE, anchor="#branch-scoped-key-6")
    assert "under different keys" in page.inner_text("h1")
    page.keyboard.press("k")
    assert "-5-" in page.url
    page.keyboard.press("/")
    page.keyboard.type("harm again by")
    assert page.locator("#list a:visible").count() == 1
    page.keyboard.press("Enter")
    assert texts(page, "#headline a") == ["duplicate-effect"]
    page.fill("#search", "")
    page.select_option("#rule", "hazard")
    assert page.locator("#list a:visible").count() == 3


def test_light_and_dark(visit):
    page = visit(STALE_OVERRIDE)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.keyboard.press("t")
    assert page.evaluate(background) == light


SHOW_EACH = """() => items.map((item) => {
  history.replaceState(null, "", `#${item.id}`);
  show();
  const drawn = [...document.querySelectorAll(".card.proof")].map((card) => +card.dataset.position);
  const text = document.querySelector("main").textContent;
  const proof = (item.proof ?? []).map((step) => step.position);
  return [drawn, proof, text, document.querySelectorAll("img").length];
})"""


def test_every_line_of_every_cases_proof_is_drawn(visit):
    shown = visit(CASES, "--any-winner").evaluate(SHOW_EACH)
    assert len(shown) > 80
    for drawn, proof, text, _ in shown:
        assert drawn == proof
        assert not re.search("undefined|NaN|null", text)


def test_markup_in_any_field_stays_text(visit, tmp_path):
    def evil(field):
        return f"</script><!--<img src=//localhost:9/{field} onerror=alert(1)>$style'\""

    a, b, unit, effect = map(evil, ("a", "b", "unit", "effect"))
    journal = [
        line("journal", version=1, source=evil("source"), blind_spots=[evil("spot")]),
        fork(unit, [a, b], checkpoint=evil("checkpoint")),
        write(a, evil("resource"), evil("version"), at=evil("at"), origin=evil("origin")),
        read(b, evil("resource"), evil("version")),
        line("note", branch=b, text=evil("note")),
        send(
            a,
            effect,
            evil("key"),
            intent=evil("intent"),
            receipt=evil("receipt"),
            args={evil("name"): evil("value")},
        ),
        rollback(a, restored={evil("resource"): None}),
        merge(unit, [b]),
        line("read", branch=evil("error"), resource="x"),
    ]
    page = visit(write_journal(tmp_path / "<img src=x>.jsonl", journal), "--show-args")
    shown = page.evaluate(SHOW_EACH)
    assert [markup for *_, markup in shown] == [0] * len(shown)
    page.click("#to-overview")
    page.locator(".rules").wait_for()
    everything = (
        "".join(text for _, _, text, _ in shown)
        + page.text_content("body > #errors")
        + page.text_content("main")
    )
    for field in (
        "a",
        "unit",
        "effect",
        "resource",
        "at",
        "origin",
        "note",
        "key",
        "receipt",
        "spot",
        "error",
    ):
        assert f"<img src=//localhost:9/{field} onerror" in everything


def test_a_clean_run_gets_an_overview(visit):
    page = visit(SAMPLES / "incident-duplicate-notice-fixed.jsonl")
    assert "found nothing" in page.inner_text("h1")
    assert texts(page, "#list b") == ["order-7/step-12"]
    page.keyboard.press("j")
    assert texts(page, ".card.defer .act") == ["queues notify (delay-notice)"] * 2


def test_an_audit_that_read_nothing_says_so(visit, tmp_path):
    page = visit(tmp_path / "missing.jsonl")
    assert page.inner_text("header .badge") == "ERROR"
    assert "missing.jsonl: cannot read it" in page.inner_text("#errors")


def test_args_are_not_in_the_file_unless_asked_for():
    assert "c-41" not in command("check", DUPLICATE_NOTICE, "--format", "html").out
    assert "c-41" in command("check", DUPLICATE_NOTICE, "--format", "html", "--show-args").out


def test_a_flood_of_long_findings_stays_small_and_hides_no_rule(tmp_path):
    names = [f"{number}{'<' * 300}" for number in range(1500)]
    flood = [send(name, "notify", None, intent=name) for name in names]
    rare = [write(names[0], "x"), read(names[1], "x")]
    size, content = content_of(
        tmp_path, [*CATALOGUE, fork("u", names), *flood, *rare, merge("u", names[1:2])]
    )
    assert size < 5_000_000
    found = {rule["name"] for f in content["families"] for rule in f["rules"] if rule["found"]}
    assert {finding["rule"] for finding in content["findings"]} == found
    assert f"{len(content['findings']):,} of 3,001 findings" in content["tally"]
    scene = content["findings"][0]["scene"]
    assert len(scene["lanes"]) - 1 + scene["hiddenBranches"] == len(names)


def test_only_the_units_of_a_finding_are_drawn(tmp_path):
    sound = [fork("healthy", "XY"), write("X", "y"), merge("healthy", "X")]
    _, content = content_of(tmp_path, [*sound, fork("u", "AB"), write("A", "x"), merge("u", "B")])
    assert "healthy" not in json.dumps(content)


def journal_of(tmp_path, *events, name="run.jsonl"):
    return write_journal(tmp_path / name, events)


def test_what_is_owed_is_the_plans_and_an_unsafe_undo_is_no_undo(visit):
    page = visit(DUPLICATE_NOTICE)
    (entry,) = json.loads(command("plan", DUPLICATE_NOTICE, "--format", "json").out)["review"]
    assert texts(page, "ul.owed b") == [entry["task"]]
    assert texts(page, ".card.fault .owed") == [f"owed: {entry['task']}"]
    assert texts(page, ".card.compensate .act") == ["sends notify.cancel"]
    assert not re.search("undone|undoes", page.text_content("#picture"))
    assert page.locator("#picture .arrow.undo").count() == 0


def test_the_overview_lists_all_that_the_plan_does(visit):
    page = visit(STALE_OVERRIDE, anchor="#overview")
    plan = json.loads(command("plan", STALE_OVERRIDE, "--format", "json").out)
    assert texts(page, "ul.owed b") == [entry["task"] for entry in plan["rederive"]]


def test_a_pass_says_which_rules_ran_and_what_they_could_not_see(visit, tmp_path):
    header = line("journal", version=1, blind_spots=["raw sockets"])
    journal = journal_of(tmp_path, header, fork("u", "AB"), write("A", "x"), merge("u", "A"))
    page = visit(journal, "--ignore", "lost-update")
    results = dict(zip(*(texts(page, f"td:nth-child({n})") for n in (1, 2)), strict=True))
    assert results == dict.fromkeys(RULES, "found nothing") | {"lost-update": "did not run"}
    for text in ("no calls", "No calls were recorded", "No reads were recorded", "raw sockets"):
        assert text in page.inner_text("#words")


def test_the_picture_of_a_pass_has_the_trunks_lines_or_counts_them(visit, tmp_path):
    def unit(name):
        call = line("effect", effect="notify", intent=name)
        return [fork(name, [name]), write(name, name), merge(name, [name]), read(None, name), call]

    page = visit(journal_of(tmp_path, *CATALOGUE, *unit("one"), *unit("two")))
    page.keyboard.press("j")
    assert texts(page, ".card.read .act, .card.effect .act") == ["reads one", "sends notify (one)"]
    assert "4 more lines of trunk" in page.inner_text("#omitted")


def test_a_link_stays_with_its_finding_or_says_that_it_is_gone(visit, tmp_path):
    first, second = (tmp_path / name for name in ("a.jsonl", "b.jsonl"))
    for copy in (first, second):
        copy.write_bytes(STALE_OVERRIDE.read_bytes())
    link = visit(second).locator("#headline a").get_attribute("href")
    assert "b.jsonl:4" in visit(first, second, anchor=link).inner_text("#headline")
    page = visit(first, anchor=link)
    assert "is not in this page" in page.inner_text("h1")
    assert page.locator(".card").count() == 0
    page = visit(first, second, anchor="#aborted-read-4")
    assert texts(page, "#headline a") == [f"{first}:4", f"{second}:4"]


def test_back_returns_to_the_finding_before_and_the_dropdown_takes_no_keys(visit):
    page = visit(DUPLICATE_NOTICE)
    page.keyboard.press("j")
    page.go_back()
    page.locator("#headline a", has_text="duplicate-effect").wait_for()
    page.focus("#rule")
    page.select_option("#rule", "unsafe-compensator")
    page.keyboard.press("j")
    assert texts(page, "#headline a") == ["unsafe-compensator"]


@pytest.mark.parametrize("words", ["run-77", "uneven join", "honour a key", "pay.py:9"])
def test_the_filter_finds_all_that_is_on_the_screen(visit, tmp_path, words):
    first = line("effect", effect="pay", intent="p", origin="run-77", at="pay.py:9")
    again = first | {"cause": {"why": "an uneven join ran it again"}}
    leak = [fork("u", "AB"), write("A", "x"), merge("u", "B")]
    register = line("register", effect="pay", class_="irreversible")
    page = visit(journal_of(tmp_path, register, first, again, *leak))
    page.fill("#search", words)
    assert texts(page, "#list a:visible b") == ["duplicate-effect"]


def test_another_finding_starts_at_its_top(visit):
    page = visit(DUPLICATE_NOTICE)
    page.set_viewport_size({"width": 1440, "height": 400})
    page.evaluate("document.querySelector('#words').scrollTo(0, 150)")
    page.keyboard.press("j")
    assert page.evaluate("document.querySelector('#words').scrollTop") == 0


def test_the_date_stands_wherever_it_changes(visit, tmp_path):
    times = ["2026-03-01T23:59:58Z", "2026-03-01T23:59:59Z", "2026-03-02T00:00:01Z"]
    events = [fork("u", "AB"), write("A", "x"), merge("u", "B")]
    page = visit(journal_of(tmp_path, *(e | {"ts": t} for e, t in zip(events, times, strict=True))))
    assert texts(page, ".gutter") == [
        "line 1 2026-03-01 23:59:58.000Z",
        "line 2 23:59:59.000Z",
        "line 3 2026-03-02 00:00:01.000Z",
    ]


def test_an_undo_that_worked_on_a_retry_says_so(visit, tmp_path):
    undo = line("compensate", of="h", key="undo-h")
    page = visit(
        journal_of(
            tmp_path,
            line("register", effect="hold", class_="compensable", compensator="free"),
            line("register", effect="free", class_="idempotent"),
            fork("u", "AB"),
            line("effect", branch="A", effect="hold", intent="i", key="k", id="h"),
            merge("u", "B"),
            undo | {"outcome": "failed"},
            undo,
        )
    )
    page.keyboard.press("j")
    assert page.locator(".label").all_text_contents() == ["undone on a retry by trunk"]
    assert texts(page, ".card.compensate b") == ["tries to undo", "undoes"]


def test_a_lost_write_is_the_rollbacks_fault(visit):
    page = visit(CASES / "workspace-restore-wipes-winner.jsonl", "--select", "lost-write")
    assert texts(page, ".card.fault .act") == ["rolled back"]
    assert texts(page, ".steps .fault b") == ["wiped here"]


def test_long_names_stay_apart_on_the_arrows(visit, tmp_path):
    a, b, c = (f"candidate-for-order-2026-000123-variant-{name}-of-the-plan" for name in "abc")
    reads = [write(a, "x"), read(b, "x"), write(b, "y"), read(c, "y")]
    page = visit(
        journal_of(tmp_path, fork("u", [a, b, c]), *reads, rollback(a), merge("u", [b, c]))
    )
    labels = sorted(page.locator(".label").all_text_contents())
    assert ["variant-b" in labels[0], "variant-c" in labels[1]] == [True, True]


def test_the_repeats_of_a_finding_are_one_entry(visit, tmp_path):
    register = line("register", effect="pay", class_="irreversible")
    page = visit(journal_of(tmp_path, register, *[line("effect", effect="pay", intent="p")] * 30))
    (entry,) = texts(page, "#list .message")
    assert entry.endswith("(29 times)")
    assert page.inner_text("#tally") == "29 findings in all."


def test_a_secret_on_a_card_is_masked(tmp_path):
    token = "ghp_" + "a1B2" * 9
    note = line("note", branch="A", text=f"used {token}")
    _, content = content_of(tmp_path, [fork("u", "AB"), write("A", "x"), note, merge("u", "B")])
    assert "used [secret]" in json.dumps(content["findings"][0]["scene"])


CUT_OR_OUT_OF_VIEW = """() => items.filter((item) => {
  history.replaceState(null, "", `#${item.id}`);
  show();
  const boxes = [...document.querySelectorAll(".card")].map((card) => card.getBoundingClientRect());
  const fault = document.querySelector(".card.fault").getBoundingClientRect();
  const frame = document.querySelector("#picture").getBoundingClientRect();
  const seen = fault.top >= frame.top && fault.bottom <= Math.min(frame.bottom + 1, innerHeight);
  const fits = boxes.every((box) => box.left >= 0 && box.right <= innerWidth);
  return !(seen && fits && document.documentElement.scrollWidth <= innerWidth);
}).map((item) => item.place)"""


def test_on_a_phone_no_card_is_cut_and_the_fault_is_in_view(visit):
    page = visit(CASES, SAMPLES)
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate(CUT_OR_OUT_OF_VIEW) == []
    page.click("#to-list")
    page.locator("#list a").nth(20).click()
    assert page.evaluate("scrollY") == 0


LAYOUT = """() => [...document.querySelectorAll(".card")].map((card) => {
  const { left, right, y } = boxOf(card);
  return [left, right, y].map(Math.round);
})"""


def test_in_print_the_cards_stay_where_the_arrows_were_drawn(visit):
    page = visit(STALE_OVERRIDE)
    on_screen = page.evaluate(LAYOUT)
    page.evaluate("draw = () => {}")  # no script runs while a page is laid out for the printer
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})
    assert page.evaluate(LAYOUT) == on_screen
    grid = page.locator(".grid").bounding_box()
    assert grid["x"] + grid["width"] <= 700


def test_the_chain_from_the_lost_write_is_drawn_and_told(visit, tmp_path):
    relay = [event for a, b in ("AB", "BC", "CD") for event in (write(a, a), read(b, a))]
    page = visit(journal_of(tmp_path, fork("u", "ABCD"), *relay, rollback("A"), merge("u", "BCD")))
    assert texts(page, ".card.tainted .act") == ["reads B", "reads C"]
    assert texts(page, ".chain") == [
        "the lost write → B read A (line 3) → C read B (line 5) → D read C (line 7)"
    ]


def test_a_temporal_reset_stands_on_its_card_and_rows_have_event_ids(visit):
    data = ROOT / "tests" / "adapters" / "data"
    page = visit(data / "temporal", "--config", data / "temporal.toml")
    assert "a reset to event 34" in page.inner_text("h1")
    assert "a reset to event 34" in page.inner_text(".card.fault .cause")
    assert any("event 40 attempt 3 of 3" in gutter for gutter in texts(page, ".gutter"))


def test_a_ledgers_rows_are_drawn(visit):
    folder = SAMPLES / "payments"
    options = ["--config", folder / "specaudit.toml", "--ledger", f"charge={folder}/payments.csv"]
    page = visit(folder / "checkout.jsonl", *options)
    assert texts(page, ".card.ledger.proof .act") == ["the ledger lists charge → Paid, ch_2a"]
    assert all(drawn == proof for drawn, proof, _, _ in page.evaluate(SHOW_EACH))


def test_a_secret_in_a_files_name_is_masked(tmp_path):
    journal = tmp_path / "run-token=abcdef123456xyz.jsonl"
    journal.write_bytes(STALE_OVERRIDE.read_bytes())
    status, out, _ = command("check", journal, "--format", "html")
    assert (status, "abcdef123456" in out) == (1, False)
