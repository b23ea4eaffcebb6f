"""The baseline: the kinds of fault that a project already knows of."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import msgspec

from specaudit.auditor.findings import Finding
from specaudit.auditor.fingerprint import Fault, Topic, fault_of
from specaudit.config import Config
from specaudit.errors import UsageError
from specaudit.files import replacing, repository_root, short_name
from specaudit.rules import Kind

VERSION = 1


class Entry(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """One known kind of fault, as the file spells it."""

    rule: str
    kind: Kind
    effect: str | None = None
    resource: str | None = None
    unit: str | None = None
    certain: bool = True  # false for harm that only may have happened
    note: str | None = None  # the user's own; an update keeps it

    def __post_init__(self) -> None:
        if [self.effect, self.resource, self.unit].count(None) != 2:
            raise ValueError("an entry needs exactly one of effect, resource and unit")

    @property
    def fault(self) -> Fault:
        topic = next(topic for topic in get_args(Topic) if getattr(self, topic) is not None)
        return Fault(self.rule, topic, getattr(self, topic))

    def covers(self, finding: Finding) -> bool:
        """A known fault that gets worse is news."""
        return _gravity(self) >= _gravity(finding)

    def __str__(self) -> str:
        return f"{'' if self.certain else 'possible '}{self.kind} {self.fault}"


def _gravity(fault: Entry | Finding) -> int:
    return 0 if fault.kind == "hazard" else 2 if fault.certain else 1


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    faults: list[Entry]


@dataclass(frozen=True)
class Baseline:
    """A baseline file, and its entries."""

    path: Path  # absolute
    name: str  # for reports
    entries: dict[Fault, Entry]

    def fault_of(self, finding: Finding) -> Fault:
        return fault_of(finding, self._project)

    @cached_property
    def _project(self) -> str:
        # The checkout lies elsewhere on each machine that shares the baseline.
        return os.path.join(repository_root(self.path.parent) or self.path.parent, "")

    def updated(self, findings: Iterable[Finding], settled: Iterable[str]) -> "Baseline":
        """With these findings' faults, and without any other of the `settled` rules."""
        settled = set(settled)
        entries = {f: entry for f, entry in self.entries.items() if f.rule not in settled}
        for finding in findings:
            fault = self.fault_of(finding)
            if fault not in entries or not entries[fault].covers(finding):
                note = self.entries[fault].note if fault in self.entries else None
                about = {str(fault.topic): fault.pattern}
                certain = finding.certain or finding.kind == "hazard"
                entries[fault] = Entry(
                    fault.rule, finding.kind, **about, certain=certain, note=note
                )
        return replace(self, entries=entries)

    def save(self) -> None:
        """Sorted, an entry a line, so that a change to it reads well in a review."""
        lines = (
            msgspec.json.format(msgspec.json.encode(self.entries[fault]), indent=0)
            for fault in sorted(self.entries)
        )
        faults = b",".join(b"\n    " + line for line in lines)
        try:
            with replacing(self.path) as stream:
                stream.write(b'{\n  "version": %d,\n  "faults": [%b\n  ]\n}\n' % (VERSION, faults))
        except OSError as error:
            raise UsageError(f"cannot write {self.name}: {error.strerror}") from None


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
    entries.sort(key=_gravity)  # so that the worst wins, where a merge left a fault in twice
    return Baseline(file, name, {entry.fault: entry for entry in entries})


def _parse(content: bytes, name: str) -> list[Entry]:
    try:
        if not content.strip():
            raise ValueError("it is empty; --update-baseline writes it")
        document = json.loads(content)
        match document:
            case {"version": int(version), "faults": _} if version > VERSION:
                raise ValueError(f"it is of format {version}; upgrade specaudit")
        # Through JSON again, which refuses text that could not be written back.
        return msgspec.json.decode(json.dumps(document), type=_File).faults
    except (ValueError, RecursionError) as error:
        cause = "it has merge conflicts" if b"\n<<<<<<< " in content else error
        raise UsageError(f"{name} is not a baseline that can be read: {cause}") from None
