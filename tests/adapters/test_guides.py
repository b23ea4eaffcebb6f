import re
import shutil
import sqlite3
import tomllib
from contextlib import closing

import msgspec
import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from specaudit.config import EffectPolicy, Policy, SpeculationPolicy
from tests.adapters.agents import World
from tests.adapters.patterns import replay_before_the_tools
from tests.adapters.support import DATA
from tests.guides import follow
from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_the_langgraph_guide():
    with closing(sqlite3.connect("checkpoints.db", check_same_thread=False)) as database:
        replay_before_the_tools(World(), SqliteSaver(database))
    assert follow("docs/langgraph.md") == 5


def test_the_page_on_requests():
    assert follow("docs/requests.md") == 4


def test_the_opentelemetry_guide():
    shutil.copy(DATA / "otlp" / "retry.jsonl", "spans.jsonl")
    assert follow("docs/opentelemetry.md") == 4


def test_the_policy_page():
    shutil.copy(DATA / "otlp" / "retry.jsonl", "spans.jsonl")
    assert follow("docs/policy.md") == 4
    page = (ROOT / "docs" / "policy.md").read_text(encoding="utf-8")
    for example in re.findall(r"```toml\n(.*?)```", page, re.DOTALL):
        assert msgspec.convert(tomllib.loads(example), Policy) != Policy()
    for table in (EffectPolicy, SpeculationPolicy):
        assert [key for key in table.__struct_encode_fields__ if f"`{key}`" not in page] == []
