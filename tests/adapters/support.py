"""Auditing a record under a policy, and a service that counts what it receives."""

from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import specaudit

DATA = Path(__file__).parent / "data"
CORES = [None, "ctrace", "pytrace"]  # no coverage tool, and coverage's tracers in C and in Python


@contextmanager
def traced(core, file):
    """Measure the coverage of a file, if a core is given.

    Prefer it as a decorator: the recorder follows a `with` of it, as one of the program's own.
    """
    if core is None:
        yield None
        return
    import coverage

    measuring = coverage.Coverage(data_file=None, config_file=False, include=[file])
    measuring.set_option("run:core", core)
    with measuring.collect():
        yield measuring


def audit(path, source_format, policy="", **options):
    Path("policy.toml").write_text(policy, encoding="utf-8")
    return specaudit.audit(path, config="policy.toml", source_format=source_format, **options)


def rules(result):
    """How often each rule fired, in an audit that had no errors."""
    assert result.errors == []
    return dict(Counter(finding.rule for finding in result.findings))


def duplicates(result):
    assert result.errors == []
    return [finding for finding in result.findings if finding.rule == "duplicate-effect"]


def errors(result):
    assert result.verdict == "error"
    return "\n".join(map(str, result.errors))


class Service:
    """The outside world. `faults` lists, by tool, what its next calls raise."""

    def __init__(self):
        self.received = []
        self.faults = {}

    def receive(self, name, *what):
        fault = self.faults[name].pop(0) if self.faults.get(name) else None
        if not isinstance(fault, RateLimitedError):
            self.received.append((name, *what))
        if fault is not None:
            raise fault
        return f"{name}-{len(self.received)}"

    @property
    def surplus(self):
        """Calls beyond the first of each kind."""
        return len(self.received) - len(set(self.received))


class RateLimitedError(Exception):
    """A refusal: nothing was applied."""

    status_code = 429
