"""What is kept of a value, and what is shown of a text."""

import hashlib
import json
import os
import stat
import subprocess
import sys

import pytest

from specaudit.redact import comparable, digest_args, mask, redacted, shown
from tests.redact.planted import PLANTED, leaked


@pytest.mark.parametrize("kind", PLANTED)
def test_a_secret_is_known_by_its_shape_and_still_compares(kind):
    text, secret = PLANTED[kind]
    kept = redacted([text])
    assert leaked(json.dumps(kept) + mask(text) + mask(json.dumps(text)) + shown(text)) == []
    assert kept == redacted([text]) != redacted([text.replace(secret, secret[:-1] + "_")])


@pytest.mark.parametrize(
    "value",
    [
        4242424242424242,
        {"pin": 739146},
        {"user": {"apiKey": "swordfish"}},
        {"4242424242424242": "declined"},
        [("X-Auth-Token", "swordfish")],
        [{"name": "DB_PASSWORD", "value": "swordfish"}],
        ["curl", "-u", "jo:tr0ub4dor", "https://example.test"],
        ["deploy", "--token", "swordfish"],
        '{"password": "swordfish"}',
        {"password": "swordfish", "log": "tried swordfish"},
    ],
    ids=str,
)
def test_a_secret_is_known_by_its_name_or_its_place(value):
    assert leaked(json.dumps(redacted(value)) + shown(value)) == []


@pytest.mark.parametrize(
    "text",
    [
        "order-3fa85f64-5717-4562-b3fc-2c963f66afa6:delay-notice",
        "pi_3MtwBwLkdIwHu7ix28a3tqPa",
        "9c1185a5c5e9fc54612808977ee8f548b2258d31",
        "Users/Alice/projects/app2/src/main/java1",
        "1772442002000000 1772442002.123456 2030-01-31 4242424242424241",
        "task-refund-the-customer-2030",
        "notify key=po-17:notice, max_tokens=200",
        "was done by auth: it has no class",
        "reset_password: it has no class",
        "the basic plan, a bearer instrument",
        "https://example.test:8443/a@b?page=2",
        "https://example.test/a?key=order-7&code=NOK",
        "token_count: 12, page_token=3, secret_name=db, auth_type=oauth2",
        "sk-learn-pipeline-training-run-2030",
        "signature: (a, b) -> c",
        "pass=3 fail=0",
        "re_3MtwBwLkdIwHu7ix28a3tqPa, exit code 1234, <name>jo</name>",
        "get_token_for_the_current_customer_account",
    ],
)
def test_ordinary_text_is_left_as_it_is(text):
    assert (mask(text), redacted(text)) == (text, text)


@pytest.mark.parametrize(
    "piece", ["a=", 'a="\\', "1", "1 ", "-", "eyJ", "://a:", " -u", "sk-", "login ", "</a><a "]
)
def test_long_hostile_text_is_got_through(piece):
    assert mask(piece * 5000 + " pin=739146").endswith(("[secret]", "[secret]]"))


def test_a_short_secret_leaves_no_digest_that_can_be_guessed():
    guess = hashlib.sha256(b"1234").hexdigest()[:12]
    assert guess not in json.dumps(redacted({"pin": "1234"}))
    assert guess not in json.dumps(redacted(comparable({"pin": "123456", "log": "tried 123456"})))
    assert guess not in mask(json.dumps(comparable({"pin": "1234"})))


@pytest.mark.slow
def test_the_key_is_the_users_own_and_the_same_in_each_process(tmp_path):
    def kept(**variables):
        env = {k: v for k, v in os.environ.items() if k != "SPECAUDIT_KEY"} | variables
        script = "from specaudit.redact import *; print(redacted({'pin': 1234}), key_id())"
        return subprocess.check_output([sys.executable, "-c", script], env=env)

    one, other = str(tmp_path / "one"), str(tmp_path / "other")
    assert kept(XDG_STATE_HOME=one) == kept(XDG_STATE_HOME=one) != kept(XDG_STATE_HOME=other)
    key = tmp_path / "one" / "specaudit" / "key"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert kept(XDG_STATE_HOME=other, SPECAUDIT_KEY=key.read_text().strip()) == kept(
        XDG_STATE_HOME=one
    )
    assert b"hmac:" in kept(XDG_STATE_HOME=str(key))  # no folder can be made there


def test_a_guards_digests_are_those_of_the_first_release():
    assert digest_args({"to": "jo", "cents": 900.0, "tags": {"b", "a"}}, b"salt") == {
        "to": "fea8054805f2e1bd",
        "cents": "d8494c721d35192f",
        "tags": "095c8ac8a39460e2",
    }


@pytest.mark.parametrize("name", PLANTED)
def test_masking_twice_changes_nothing_more(name):
    once = mask(str(PLANTED[name][0]))
    assert mask(once) == once


@pytest.mark.parametrize("text", ["Pin 4821", "Otp is 482193", "VERIFICATION CODE 482193"])
def test_the_word_before_a_secret_may_have_any_letter_case(text):
    assert "4821" not in mask(text)
