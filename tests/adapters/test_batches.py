"""A batch whose reply is lost, and whose items are then sent again in another form."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from tests.adapters.shop import audited, checked
from tests.adapters.support import rules

MAILS = [{"to": f"u{n}@example.com", "subject": "Your order has shipped"} for n in range(4)]
BATCH = "/emails/batch"
FAULTY, HEALTHY = [], []


def faulty(program):
    FAULTY.append(program)
    return program


def healthy(program):
    HEALTHY.append(program)
    return program


@pytest.fixture
def post(shop):
    """Sends a request. With `meets`, the service applies it and drops the reply, or refuses it."""

    def post(path, body=None, key=None, meets=None, form=None):
        shop.faults[path] = [meets]
        headers = {"Idempotency-Key": key} if key else {}
        reply = requests.post(shop.url + path, form, body, headers=headers, timeout=5)
        reply.raise_for_status()

    return post


def falling_back(post, batch, others, path=BATCH, to="/emails", meets="drop"):
    try:
        post(path, batch, meets=meets)
    except OSError:
        for body in others:
            post(to, body)


@faulty
def one_by_one(post):
    falling_back(post, MAILS, MAILS)


@faulty
def after_a_gateway_timeout(post):
    falling_back(post, {"messages": MAILS}, MAILS, "/bulk/emails", "/email", meets="504")


@faulty
def with_the_shared_fields_in_each(post):
    batch = {"from": "shop", "count": 4, "messages": MAILS}
    falling_back(post, batch, [{"from": "shop", **mail} for mail in MAILS])


@faulty
def to_each_recipient(post):
    batch = {"recipients": ["+15550100", "+15550101"], "text": "We are closed today"}
    singles = [{"to": to, "text": batch["text"]} for to in batch["recipients"]]
    falling_back(post, batch, singles, "/sms/send-bulk", "/sms/send")


@faulty
def with_the_id_in_the_path(post):
    try:
        post("/invoices/remind/batch", {"ids": [101, 102]}, meets="drop")
    except OSError:
        post("/invoices/101/remind")


@faulty
def in_halves(post):
    falling_back(post, MAILS, [MAILS[:2], MAILS[2:]], "/emails", "/emails")


@faulty
def of_a_batch_with_more_fields_than_a_record_keeps(post):
    mails = [{"to": f"u{n}@example.com", "subject": "Hello", "lang": "en"} for n in range(200)]
    falling_back(post, mails, mails[:3])


@faulty
def as_forms(post):
    try:
        post("/payouts/batch", form={"items[0][to]": "a", "items[1][to]": "b"}, meets="drop")
    except OSError:
        post("/payouts", form={"to": "a"})


@faulty
def after_an_alert_and_outside_the_handler(post):
    with suppress(OSError):
        post(BATCH, MAILS, meets="drop")
    post("/alerts", {"text": "The batch has failed"})
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda mail: post("/emails", mail), MAILS))


@faulty
def in_a_buffer_that_has_grown(post):
    buffer = []
    for mail, meets in zip(MAILS, [None, "drop", None, None], strict=True):
        buffer.append(mail)
        with suppress(OSError):
            post(BATCH, buffer, meets=meets)
            buffer.clear()


@faulty
def under_keys_that_the_batch_did_not_carry(post):
    try:
        post(BATCH, MAILS, key="campaign-7", meets="drop")
    except OSError:
        for mail in MAILS:
            post("/emails", mail, key=f"campaign-7:{mail['to']}")


@healthy
def after_a_refusal(post):
    falling_back(post, MAILS, MAILS, meets=413)


@healthy
def with_a_key_in_each_item(post):
    for count in (2, 12):  # the keys of many items are recorded as one digest
        mails = [
            {"to": f"u{count}.{n}", "idempotency_key": str(uuid.uuid4())} for n in range(count)
        ]
        falling_back(post, mails, mails)


@healthy
def into_a_dead_letter_queue(post):
    falling_back(post, MAILS, MAILS, to="/emails/failed")


@healthy
def that_tells_somebody_else(post):
    falling_back(post, MAILS, [{**MAILS[0], "to": "ops@example.com"}])


@healthy
def that_is_followed_by_the_next_batch(post):
    for meets, mails in [("drop", MAILS[:2]), (None, MAILS[2:])]:
        with suppress(OSError):
            post(BATCH, mails, meets=meets)


@healthy
def whose_items_differ_only_in_fields_that_a_record_does_not_keep(post):
    for meets, first in [("drop", 0), (None, 50)]:
        mails = [{"index": n, "subject": "Hi", "to": [f"u{first + n}"]} for n in range(50)]
        with suppress(OSError):
            post(BATCH, mails, meets=meets)


@healthy
def whose_items_have_their_values_crossed(post):
    payouts = [{"from": "a", "to": "b"}, {"from": "c", "to": "d"}]
    falling_back(post, payouts, [{"from": "b", "to": "a"}], "/payouts/batch", "/payouts")
    falling_back(
        post, payouts[:1], [[{"from": "a", "to": "d"}, {"from": "c", "to": "b"}]], to=BATCH
    )


@healthy
def that_reports_every_items_state_each_time(post):
    for left, meets in [(9, None), (8, "drop"), (7, None)]:
        with suppress(OSError):
            post("/stock/batch", [{"sku": "a", "left": left}, {"sku": "b", "left": 3}], meets=meets)


@healthy
def whose_item_is_in_another_customers_order(post):
    order = {"customer": "c1", "items": [{"sku": "a"}, {"sku": "b"}]}
    falling_back(post, order, [{**order, "customer": "c2"}], "/orders", "/orders")


@healthy
def whose_list_is_only_of_tags(post):
    page = {"to": "first", "tags": ["db", "prod"]}
    falling_back(post, page, [{**page, "to": "second"}], "/pages", "/pages")


@healthy
def whose_items_only_set_values(post):
    rows = [{"sku": "a", "price": 1}, {"sku": "b", "price": 2}]
    falling_back(post, rows, rows, "/prices/batch/upsert", "/prices/upsert")


@healthy
def that_is_settled_under_its_key(post):
    try:
        post(BATCH, MAILS, key="campaign-7", meets="drop")
    except OSError:
        post(BATCH, MAILS, key="campaign-7")
    post("/emails", MAILS[0])


@pytest.mark.parametrize("program", FAULTY)
def test_items_that_are_sent_again_are_one_finding(program, post):
    (finding,) = audited(lambda: program(post)).findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "one of its items was sent again" in finding.message
    setting, table = re.search(r"write (.+?) under (\[.+?\])", finding.fix).groups()
    assert rules(checked(f"{table}\n{setting}")) == {}


@pytest.mark.parametrize("program", HEALTHY)
def test_a_lost_batch_passes(program, post):
    assert rules(audited(lambda: program(post))) == {}
