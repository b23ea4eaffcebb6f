"""Finding and reading the configuration."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from specaudit.config.policy import EffectPolicy, SpeculationPolicy
from specaudit.config.settings import Config, Ignore
from specaudit.errors import UsageError, did_you_mean
from specaudit.journal.events import EffectClass
from specaudit.journal.spelling import letters, slips

CONFIG_NAME = "specaudit.toml"
_NEAR_FILE_NAMES = [
    *(
        f"{stem}.toml"
        for stem in ("spec-audit", "spec_audit", ".specaudit", "SpecAudit", "Specaudit")
    ),
    "specaudit.toml.txt",  # as Notepad saves it
]
Table = TypeVar("Table", bound=msgspec.Struct)
_NAMED_TABLES: dict[str, type[msgspec.Struct]] = {
    "effects": EffectPolicy,
    "speculation": SpeculationPolicy,
}
_IGNORE_FORMS = re.compile(rb"(?m)^\s*ignore\s*="), re.compile(rb"ignore\s*\]\]")
_BOTH_IGNORES = (
    "; `ignore = [...]` and [[ignore]] cannot share a file, so give each rule an [[ignore]]"
)


def load_config(path: str | os.PathLike[str] | None = None, start: Path | None = None) -> Config:
    """The configuration at `path`, or else the nearest from `start` (or here) upwards."""
    if path is not None:
        table = _read(Path(path))
        if table is None:
            raise UsageError(f"{os.fspath(path)}: it has no [tool.specaudit] table")
        return _convert(table, os.fspath(path))
    start = start or Path.cwd()
    for folder in (start, *start.parents):
        for file in (folder / CONFIG_NAME, folder / "pyproject.toml"):
            if file.is_file() and (table := _read(file)) is not None:
                return _convert(table, os.path.relpath(file))
        for file in filter(Path.is_file, map(folder.joinpath, _NEAR_FILE_NAMES)):
            raise UsageError(f"{os.path.relpath(file)} would be ignored; name it {CONFIG_NAME}")
    return Config()


def _read(file: Path) -> Any:
    try:
        content = file.read_bytes()
        document = tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise UsageError(f"{file}: cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{file}: the bytes are not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = _BOTH_IGNORES if all(form.search(content) for form in _IGNORE_FORMS) else ""
        raise UsageError(f"{file}: bad TOML: {error}{hint}") from None
    match document:
        case {"tool": {"specaudit": table}} if file.name == "pyproject.toml" or len(document) == 1:
            return table
        case {"tool": dict(tools)} if "specaudit" not in tools:
            _refuse_near_names(file, "tool.", tools)
    if "tool" not in document or file.name == "pyproject.toml":
        _refuse_near_names(file, "", document)
        for name in _near_names("tool", document):
            if isinstance(document[name], dict):
                _refuse_near_names(file, f"{name}.", document[name])
    return None if file.name == "pyproject.toml" else document


def _refuse_near_names(file: Path, prefix: str, tables: Iterable[str]) -> None:
    """A table that was meant for us and is ignored takes its requirements with it."""
    for name in _near_names("specaudit", tables):
        raise UsageError(f"{file}: [{prefix}{name}] would be ignored; name it [tool.specaudit]")


def _near_names(meant: str, names: Iterable[str]) -> list[str]:
    """Those that differ only in letter case, separators, a plural, or one slip of the hand."""
    spellings = {meant, f"{meant}s", f"{meant}or", f"tool{meant}", *slips(meant)}
    return [name for name in names if letters(name) in spellings]


def _convert(table: Any, path: str) -> Config:
    if isinstance(table, dict):
        if "path" in table:
            raise UsageError(f"{path}: unknown key 'path'")
        # One table at a time, because msgspec does not say which entry of a map is wrong.
        for section, kind in _NAMED_TABLES.items():
            if isinstance(entries := table.get(section), dict):
                for name, entry in entries.items():
                    entries[name] = _checked(entry, kind, f"{path}: [{section}.{name}]")
        if isinstance(entries := table.get("ignore"), list):
            table["ignore"] = [
                _ignore(entry, f"{path}: [[ignore]] {number}") if isinstance(entry, dict) else entry
                for number, entry in enumerate(entries, 1)
            ]
        elif isinstance(entries, dict):
            raise UsageError(f"{path}: write [[ignore]], with double brackets")
        if isinstance(baseline := table.get("baseline"), str):
            table["baseline"] = os.path.abspath(Path(path).parent / baseline.replace("\\", "/"))
        table["path"] = path
    return _checked(table, Config, path)


def _ignore(table: dict[str, Any], where: str) -> Ignore:
    if isinstance(table.get("expires"), datetime):
        table["expires"] = table["expires"].date()
    return _checked(table, Ignore, where)


def _checked(table: Any, kind: type[Table], where: str) -> Table:
    for key in ("class", "fail_on"):
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = table[key].lower()
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        reason, _, at = str(error).replace("`", "'").partition(" - at '$.")
        if unknown := re.fullmatch("Object contains unknown field '(.*)'", reason, re.DOTALL):
            key = unknown[1]
            reason = f"unknown key {key!r}{did_you_mean(key, kind.__struct_encode_fields__)}"
            if kind is not Config and key in Config.__struct_fields__:
                reason = f"{key!r} belongs above the first table of the configuration"
            elif kind is not Config and isinstance(table.get(key), dict):
                reason += '; a name with a dot needs quotes, as in [effects."mail.send"]'
        elif at == "class'":
            reason += f"; use {', '.join(EffectClass)}"
        elif at == "fail_on'":
            reason += "; use harm or hazard"
        elif at == "expires'":
            reason = "write a date as year-month-day, as in expires = 2030-01-31"
        reason = reason.replace("Object missing required field", "it needs the key")
        raise UsageError(f"{where}: {at[:-1]}: {reason}" if at else f"{where}: {reason}") from None
