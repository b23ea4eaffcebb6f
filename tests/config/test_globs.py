from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from specaudit.config import globs
from specaudit.config.policy import EffectPolicy, Policy


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("ab*?[]!", max_size=5), max_size=30), st.text("ab[]", max_size=4))
def test_the_index_finds_what_trying_each_glob_finds(patterns, name):
    index = globs.GlobIndex((glob, position) for position, glob in enumerate(patterns))
    expected = [position for position, glob in enumerate(patterns) if fnmatchcase(name, glob)]
    assert index.matching(name) == expected


def test_a_look_up_tries_only_the_globs_that_could_match(monkeypatch):
    tried = []
    monkeypatch.setattr(globs, "fnmatchcase", lambda *pair: not tried.append(pair))
    effects = {f"service_*_{n}.*": EffectPolicy(identity=[str(n)]) for n in range(1000)}
    assert Policy(effects=effects).effect("service_eu_17.send").identity == ["17"]
    assert len(tried) == 1
