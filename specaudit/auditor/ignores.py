"""Which findings an `[[ignore]]` entry hides."""

import fnmatch
import re
from datetime import UTC, datetime

from specaudit.auditor.findings import Finding
from specaudit.config import Ignore
from specaudit.errors import UsageError
from specaudit.rules import RULES, rules_named


class IgnoreMatcher:
    """An entry that is known to name real rules, and to leave something showing."""

    def __init__(self, entry: Ignore, where: str) -> None:
        self.entry = entry
        globs = entry.globs
        try:
            self.rules = {rule for glob in globs.pop("rule", ["*"]) for rule in _rules_like(glob)}
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        narrowed = any(all(glob.strip("*?") for glob in each) for each in globs.values())
        if not narrowed and len(self.rules) == len(RULES):
            raise UsageError(f"{where}: it is too wide; name a rule, effect, resource or unit")
        self.expired = entry.expires is not None and entry.expires < datetime.now(UTC).date()
        self._patterns = {field: _any_of(each) for field, each in globs.items()}

    def matches(self, finding: Finding) -> bool:
        return finding.rule in self.rules and all(
            (name := getattr(finding, field)) is not None and pattern.fullmatch(name)
            for field, pattern in self._patterns.items()
        )


def _rules_like(glob: str) -> list[str]:
    rules = [
        rule.name
        for rule in RULES.values()
        if fnmatch.fnmatchcase(rule.name, glob) or fnmatch.fnmatchcase(rule.family, glob)
    ]
    return rules or [rule.name for rule in rules_named(glob)]


def _any_of(globs: list[str]) -> re.Pattern[str]:
    # A name such as `items[0]` also stands for itself.
    return re.compile("|".join(f"{re.escape(glob)}|{fnmatch.translate(glob)}" for glob in globs))
