"""What must not change a finding, and what must not crash the reader."""

import gzip
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specaudit
from tests.random_journals import random_journal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

quick = settings(max_examples=80, derandomize=True, database=None, deadline=None)
journals = st.integers(0, 2**32).map(random_journal)
each_format = pytest.mark.parametrize(
    ("suffix", "pack"),
    [(".jsonl", bytes), (".jsonl.gz", gzip.compress), (".jsonl.zst", zstd.compress)],
    ids=["plain", "gz", "zst"],
)

_NAMING_FIELDS = (
    *("unit", "branch", "branches", "winners", "parent", "parent_unit", "scope"),
    *("effect", "compensator", "reach", "id", "of", "resource"),
)
_AWKWARD_TEXT = [b"1e999", b"NaN", b"9" * 5000, b"[" * 5000, b"\\ud800", b"\xff\xfe", b"\0", b"\r"]
_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


def findings(journal, among=None):
    """The findings on `journal`, numbered by its own lines even when it is audited among others."""
    audited = among or journal
    audit = specaudit.audit(audited)
    assert not audit.errors
    numbers = {id(line): number for number, line in enumerate(journal, 1)}
    found = [(id(audited[f.line - 1]), f.rule, f.kind, f.certain) for f in audit.findings]
    return sorted((numbers[line], *rest) for line, *rest in found if line in numbers)


def interleave(rng, *journals):
    turns = [turn for journal in journals for turn in [iter(journal)] * len(journal)]
    rng.shuffle(turns)
    return [next(turn) for turn in turns]


def set_apart(line):
    """The same line about other units, branches, effects and resources."""

    def prefixed(value):
        return [f"~{name}" for name in value] if isinstance(value, list) else f"~{value}"

    changed = {field: prefixed(line[field]) for field in _NAMING_FIELDS if field in line}
    if "restored" in line:
        changed["restored"] = {prefixed(name): v for name, v in line["restored"].items()}
    return line | changed


@quick
@given(journals, st.lists(st.text("ABCXYZÉЖ森", min_size=1), min_size=3, max_size=3, unique=True))
def test_renaming_branches_changes_no_finding(journal, names):
    # These capitals occur only as branch names, so a key that spells one out follows suit.
    renaming = str.maketrans(dict(zip("ABC", names, strict=True)))
    renamed = json.loads(json.dumps(journal).translate(renaming))
    assert findings(renamed) == findings(journal)


@quick
@given(journals, journals, st.randoms(use_true_random=True))
def test_interleaving_independent_units_changes_no_finding(ours, theirs, rng):
    theirs = [set_apart(line) for line in theirs]
    together = interleave(rng, ours, theirs)
    assert findings(ours, among=together) == findings(ours)
    assert findings(theirs, among=together) == findings(theirs)


@quick
@given(journals, st.text("ab{}\n"), st.randoms(use_true_random=True))
def test_adding_notes_changes_no_finding(journal, text, rng):
    noted = []
    for line in journal:
        who = {field: line[field] for field in ("unit", "branch") if field in line}
        noted.append(line)
        noted += [{"type": "note", "text": text, **rng.choice([who, {}])}] * rng.randint(0, 2)
    assert findings(journal, among=noted) == findings(journal)
    assert len(specaudit.audit(noted).findings) == len(findings(journal))


@pytest.fixture(scope="module")
def audit_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")

    def audit(content, suffix):
        path = folder / f"run{suffix}"
        path.write_bytes(content)
        return specaudit.audit(path)

    return audit


def encoded(journal):
    return "".join(json.dumps(line) + "\n" for line in journal).encode()


def assert_coherent(audit):
    assert audit.verdict == ("error" if audit.errors else "fail" if audit.findings else "pass")


@each_format
@quick
@given(content=st.binary(max_size=200), packed=st.booleans())
def test_random_bytes_are_an_error(audit_bytes, suffix, pack, content, packed):
    assert audit_bytes(pack(content) if packed else content, suffix).verdict == "error"


@each_format
@quick
@given(
    journal=journals,
    patches=st.lists(st.binary(max_size=4) | st.sampled_from(_AWKWARD_TEXT), min_size=1),
    in_archive=st.booleans(),
    rng=st.randoms(use_true_random=True),
)
def test_damaged_bytes_crash_nothing(audit_bytes, suffix, pack, journal, patches, in_archive, rng):
    content = bytearray(pack(encoded(journal)) if in_archive else encoded(journal))
    for patch in patches:
        at = rng.randrange(len(content))
        content[at : at + rng.randint(0, 4)] = patch
    assert_coherent(audit_bytes(content if in_archive else pack(content), suffix))


@each_format
@quick
@given(journal=journals, rng=st.randoms(use_true_random=True))
def test_a_file_cut_short_is_an_error(audit_bytes, suffix, pack, journal, rng):
    content = pack(encoded(journal))
    cut = content[: rng.randrange(len(content))]
    if suffix == ".jsonl":
        cut = cut.rstrip(b"}\n")  # a cut between lines leaves a whole, shorter journal
    assert audit_bytes(cut, suffix).verdict == "error"


@quick
@given(journals, st.lists(_values, min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_any_value_in_any_field_crashes_nothing(audit_bytes, journal, values, rng):
    fields = sorted({field for line in journal for field in line})
    for value in values:
        line = rng.choice(journal)
        line[rng.choice(rng.choice([list(line), fields]))] = value
    assert_coherent(audit_bytes(encoded(journal), ".jsonl"))
