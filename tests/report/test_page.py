"""The HTML report, in a real browser."""

import json
import re

import pytest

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
from tests.support import CASES, SAMPLES, line, write_journal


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
    assert page.url.endswith("#unsafe-compensator-5")
    assert texts(page, ".steps small") == ["line 5"]
    assert page.locator(".card.fault").get_attribute("title").startswith("line 5: A effect notify")


def test_links_keys_and_filters(visit):
    page = visit(DUPLICATE_NOTICE, anchor="#branch-scoped-key-6")
    assert "under different keys" in page.inner_text("h1")
    page.keyboard.press("k")
    assert page.url.endswith("-5")
    page.keyboard.press("/")
    page.keyboard.type("again by")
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
    assert all(rule["listed"] for rule in content["rules"])
    assert f"{len(content['findings']):,} of 3,001 findings" in content["leftOut"]
    scene = content["findings"][0]["scene"]
    assert len(scene["lanes"]) - 1 + scene["hiddenBranches"] == len(names)


def test_only_the_units_of_a_finding_are_drawn(tmp_path):
    sound = [fork("sound", "XY"), write("X", "y"), merge("sound", "X")]
    _, content = content_of(tmp_path, [*sound, fork("u", "AB"), write("A", "x"), merge("u", "B")])
    assert "sound" not in json.dumps(content)
