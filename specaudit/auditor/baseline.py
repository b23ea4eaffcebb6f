"""The baseline: the faults that a project already knows of, and the source files they are in."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from specaudit.auditor.findings import Finding
from specaudit.auditor.fingerprint import TOPICS, Fingerprint, fingerprint_of, name_pattern
from specaudit.config import Config
from specaudit.errors import UsageError
from specaudit.files import replacing, repository_root, short_name
from specaudit.redact import mask
from specaudit.rules import Kind

VERSION = 2  # format 1 has no `file` and no `places`


class Entry(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """One known fault, as the file spells it."""

    rule: str
    kind: Kind
    effect: str | None = None
    resource: str | None = None
    unit: str | None = None
    file: str | None = None  # the source file that acts; without one, any does
    # How many lines of that file do. Their numbers would not outlive an edit above them.
    places: Annotated[int, msgspec.Meta(ge=1)] = 1
    certain: bool = True  # false for harm that only may have happened
    note: str | None = None  # the user's own; an update keeps it

    def __post_init__(self) -> None:
        if [self.effect, self.resource, self.unit].count(None) != 2:
            raise ValueError("an entry needs exactly one of effect, resource and unit")

    @property
    def fingerprint(self) -> Fingerprint:
        topic = next(topic for topic in TOPICS if getattr(self, topic) is not None)
        return Fingerprint(self.rule, topic, getattr(self, topic))

    @property
    def severity(self) -> int:
        """The highest `Finding.severity` that it hides."""
        return 1 if self.kind == "hazard" else 2 + self.certain

    def __str__(self) -> str:
        return f"{'' if self.certain else 'possible '}{self.kind} {self.fingerprint}"


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1, 2]
    faults: list[Entry]


class Comparison(NamedTuple):
    """Findings, as a baseline divides them."""

    new: list[Finding]
    known: list[Finding]
    unseen: list[Entry]  # that no finding matches


@dataclass(frozen=True)
class Baseline:
    """A baseline file, and its entries."""

    path: Path  # absolute
    name: str  # for reports
    entries: list[Entry]

    def compare(self, findings: Sequence[Finding]) -> Comparison:
        """A finding is known if each of its places has an entry, and none has gained a place."""
        matches = [self._matches(finding) for finding in findings]
        lines: defaultdict[Entry, set[str]] = defaultdict(set)
        for each in matches:
            for entry, line in each:
                if entry is not None:
                    lines[entry].update([line] if entry.file and line else ())
        result = Comparison([], [], [entry for entry in self.entries if entry not in lines])
        for finding, each in zip(findings, matches, strict=True):
            is_known = all(
                entry and entry.severity >= finding.severity and len(lines[entry]) <= entry.places
                for entry, _ in each
            )
            (result.known if is_known else result.new).append(finding)
        return result

    def updated(self, findings: Iterable[Finding], fully_checked: Iterable[str]) -> "Baseline":
        """With these findings' faults. Other entries of the `fully_checked` rules are dropped."""
        seen: defaultdict[tuple[Fingerprint, str | None], list[tuple[Finding, str]]]
        seen = defaultdict(list)
        for finding in findings:
            for file, line in self._places(finding):
                seen[fingerprint_of(finding, self._project), file].append((finding, line))
        fully_checked = set(fully_checked)
        entries = {(e.fingerprint, e.file): e for e in self.entries if e.rule not in fully_checked}
        placed = {fingerprint for fingerprint, file in seen if file}
        for (fingerprint, file), each in seen.items():
            if file is None and fingerprint in placed:
                continue  # an entry with no file would accept the fault anywhere
            faults: list[Finding | Entry] = [finding for finding, _ in each]
            kept = entries.get((fingerprint, file))
            worst = max([*faults, kept] if kept else faults, key=attrgetter("severity"))
            old = self._entry(fingerprint, file)
            entries[fingerprint, file] = Entry(
                fingerprint.rule,
                worst.kind,
                **{str(fingerprint.topic): fingerprint.pattern},
                file=file,
                places=max(len({line for _, line in each}), kept.places if kept else 1),
                certain=worst.certain or worst.kind == "hazard",
                note=old.note if old else None,
            )
        ordered = sorted(entries.values(), key=lambda entry: (entry.fingerprint, entry.file or ""))
        return replace(self, entries=ordered)

    def label(self, entry: Entry) -> str:
        """An entry in words, with its file where another entry differs only by that."""
        others = self._by_fingerprint.get(entry.fingerprint, ())
        is_alone = all(other.file == entry.file for other in others)
        return str(entry) if is_alone or entry.file is None else f"{entry} in {entry.file}"

    def save(self) -> None:
        """An entry a line, so that a change to it reads well in a review."""
        lines = (msgspec.json.format(msgspec.json.encode(e), indent=0) for e in self.entries)
        faults = b",".join(b"\n    " + line for line in lines)
        version = VERSION if any(entry.file for entry in self.entries) else 1
        try:
            with replacing(self.path) as stream:
                stream.write(b'{\n  "version": %d,\n  "faults": [%b\n  ]\n}\n' % (version, faults))
        except OSError as error:
            raise UsageError(f"cannot write {self.name}: {error.strerror}") from None

    def _matches(self, finding: Finding) -> list[tuple[Entry | None, str]]:
        """For each line of source that has a part in the finding, the entry that speaks of it."""
        # Release 0.1 wrote patterns with their secrets in them.
        fingerprint = fingerprint_of(finding, self._project, hide=str)
        if fingerprint not in self._by_fingerprint:
            fingerprint = fingerprint_of(finding, self._project)
        return [(self._entry(fingerprint, file), line) for file, line in self._places(finding)]

    def _entry(self, fingerprint: Fingerprint, file: str | None) -> Entry | None:
        entries = self._by_fingerprint.get(fingerprint, ())
        fitting = (entry for entry in entries if self._may_be_one_file(entry.file, file))
        # The worst wins, where a merge left a fault in twice.
        return max(fitting, key=lambda e: (e.file == file, e.severity), default=None)

    def _may_be_one_file(self, one: str | None, other: str | None) -> bool:
        """Each path starts from the folder that its program ran in, so one may end the other."""
        if one is None or other is None or one == other:
            return True
        if not (f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")):
            return False
        return not all(os.path.isfile(self._project + path) for path in (one, other))

    def _places(self, finding: Finding) -> list[tuple[str | None, str]]:
        # Which of two racing calls comes second is up to chance, so both count.
        alike = [line for line in finding.related if line.action == finding.primary.action]
        ats = sorted({line.at for line in (finding.primary, *alike) if line.at})
        return [_place(at, self._project) for at in ats] or [(None, "")]

    @cached_property
    def _by_fingerprint(self) -> dict[Fingerprint, list[Entry]]:
        entries: dict[Fingerprint, list[Entry]] = {}
        for entry in self.entries:
            entries.setdefault(entry.fingerprint, []).append(entry)
        return entries

    @cached_property
    def _project(self) -> str:
        # The checkout lies elsewhere on each machine that shares the baseline.
        return os.path.join(repository_root(self.path.parent) or self.path.parent, "")


@lru_cache(maxsize=1 << 12)
def _place(at: str, project: str) -> tuple[str | None, str]:
    """The file of an `at`, as every machine would name it, and the line."""
    file = re.sub(r"(:\d+)+( .*)?$", "", at)
    line = at[len(file) :]
    file = re.sub(
        r"^(\./)+|.*/(site|dist)-packages/", "", file.removeprefix(project).replace("\\", "/")
    )
    return mask(name_pattern(file) if os.path.isabs(file) else file), line


def open_baseline(
    config: Config, path: str | os.PathLike[str] | Literal[False] | None, *, create: bool = False
) -> Baseline | None:
    """The baseline at `path`, else the configured one. With `create`, it need not exist yet."""
    if path is None and config.baseline is not None:
        path = config.baseline
    if path is None or path is False:
        if create:
            raise UsageError("name the baseline to update, or set `baseline` in the configuration")
        return None
    file = Path(os.path.abspath(path))
    name = short_name(file)
    try:
        content = file.read_bytes()
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        if not (create and missing):
            advice = "; --update-baseline writes it" if missing else ""
            raise UsageError(f"cannot read the baseline {name}: {error.strerror}{advice}") from None
        content = b""
    entries = [] if create and not content.strip() else _parse(content, name)
    return Baseline(file, name, entries)


def _parse(content: bytes, name: str) -> list[Entry]:
    try:
        if not content.strip():
            raise ValueError("it is empty; --update-baseline writes it")
        document = json.loads(content)
        match document:
            case {"version": int(version), "faults": _} if version > VERSION:
                raise ValueError(f"it is of format {version}; upgrade specaudit")
        # Through JSON again, which refuses text that could not be written back.
        return msgspec.json.decode(json.dumps(document), type=_Document).faults
    except (ValueError, RecursionError) as error:
        reason = "it has merge conflicts" if b"\n<<<<<<< " in content else error
        raise UsageError(f"{name} is not a baseline that can be read: {reason}") from None
