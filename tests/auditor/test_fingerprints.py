import random
import string
import uuid

import pytest

import specaudit
from specaudit.auditor.fingerprint import effect_pattern, fingerprint_of, name_pattern, unit_pattern
from tests.faulty_journals import leak

pytestmark = pytest.mark.usefixtures("project")

LOWER, DIGITS = string.ascii_lowercase, string.digits
BASE62 = string.ascii_letters + DIGITS


def text(alphabet, length):
    return lambda rng: "".join(rng.choices(alphabet, k=length))


@pytest.mark.parametrize(
    ("template", "make_id", "share"),
    [
        ("runs/{}/plan", lambda rng: uuid.UUID(int=rng.getrandbits(128)), 1),
        ("runs/{}/plan", text("0123456789abcdef", 7), 1),
        ("blob_{}.json", text("0123456789ABCDEF", 40), 1),
        ("user{}/cart", lambda rng: rng.randrange(10 ** rng.randrange(1, 12)), 1),
        ("runs/01J{}", text(DIGITS + "ABCDEFGHJKMNPQRSTVWXYZ", 23), 1),
        ("/tmp/tmp{}/plan", text(LOWER + DIGITS + "_", 8), 0.99),
        ("calls/call_{}", text(BASE62, 24), 0.99),
        ("/tmp/agent-{}/plan", text(LOWER + DIGITS + "_", 8), 0.97),
        ("runs/{}/plan", text(BASE62 + "-_", 21), 0.97),
        ("runs/{}/plan", text(LOWER + DIGITS, 8), 0.93),
        ("runs/{}/plan", text(LOWER, 12), 0.9),
    ],
)
def test_fresh_ids_give_one_pattern(template, make_id, share):
    rng = random.Random(1)
    patterns = [name_pattern(template.format(make_id(rng))) for _ in range(500)]
    assert max(map(patterns.count, set(patterns))) >= share * len(patterns)


def test_temporary_folders_of_different_machines_are_one():
    folders = [
        "/tmp/pytest-of-runner/pytest-0/test_refund0",
        "/private/var/folders/x7/k2_9vq0n/T/pytest-of-jo/pytest-31/popen-gw2/test_refund_b_0",
        "C:\\Users\\jo\\AppData\\Local\\Temp",
        "/var/folders/x7/k2_9vq0n/T",
        "/home/runner/work/_temp",
    ]
    assert {name_pattern(f"{folder}/plan.md") for folder in folders} == {"{tmp}/plan.md"}


def test_names_that_people_chose_stay_apart():
    names = [
        *("17", "config", "feed", "face", "decade", "s3", "ec2", "k8s", "oauth2", "sha256sum"),
        *(
            "mailbox",
            "authkey",
            "postgresql",
            "kubectl",
            "Dockerfile",
            "UserProfile",
            "订单",
            "客户",
        ),
        *("README.md", "plan.md", "plan.json", "a", "b", "job_queue", "tmp_results", "tmp_outputs"),
        *("user1", "order1", "1/plan", "1/config", "AWS_SECRET_KEY", "getHTTPResponse"),
    ]
    for folder in ("state", "/tmp"):
        assert len({name_pattern(f"{folder}/{name}") for name in names}) == len(names)


def test_an_effect_loses_only_unmistakable_ids():
    for name in ("send_v1", "send_v2", "s3.put", "xmlrpc", "cafe"):
        assert effect_pattern(name) == name
    assert effect_pattern(f"POST /orders/17/pay/{uuid.uuid4()}") == "POST /orders/*/pay/*"


def test_an_adapters_unit_is_known_by_its_node():
    for name in ("thread 17/draft", "thread calm-noether/draft #2", "thread a/b/draft"):
        assert unit_pattern(name) == "thread */draft"
    assert unit_pattern("thread 17/review") == "thread */review"


def test_it_does_not_matter_which_branch_lost():
    findings = [specaudit.audit(leak(f"work/{loser}/plan", loser)).findings[0] for loser in "AB"]
    assert {fingerprint_of(finding).pattern for finding in findings} == {"work/{branch}/plan"}


def test_a_units_own_folder_is_an_id_whatever_it_is_called():
    def fingerprint(unit, resource):
        events = [event | {"unit": unit} for event in leak(resource)]
        return specaudit.audit(events).findings[0].fingerprint

    known = fingerprint("brave-turing", "runs/brave-turing/plan")
    assert fingerprint("calm-noether", "runs/calm-noether/plan") == known
    assert fingerprint("calm-noether", "runs/shared/plan") != known
    assert fingerprint("plan", "runs/plan") != fingerprint("budget", "runs/budget")
