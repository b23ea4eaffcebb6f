"""What makes two findings the same kind of fault, in one run or across recordings."""

from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from specaudit.auditor.patterns import effect_pattern, name_pattern, unit_pattern

if TYPE_CHECKING:
    from specaudit.auditor.findings import Finding

Topic = Literal["effect", "resource", "unit"]


class Fault(NamedTuple):
    """A kind of fault: a rule, and the pattern of what its findings are about."""

    rule: str
    topic: Topic
    pattern: str

    @property
    def fingerprint(self) -> str:
        return digest(*self)

    def __str__(self) -> str:
        return f"{self.rule} of {self.topic} {self.pattern}"


def fault_of(finding: "Finding", project: str | None = None) -> Fault:
    """The kind of fault that a finding shows. A path under `project` is taken from there."""
    rule, resource, unit = finding.rule, finding.resource, finding.unit
    if finding.effect is not None:
        return Fault(rule, "effect", effect_pattern(finding.effect))
    if resource is None:
        return Fault(rule, "unit", unit_pattern(unit or ""))
    resource = resource.removeprefix(project or "")
    actors = {line.actor for line in (finding.primary, *finding.related)} - {"trunk"}
    branches = frozenset([actor for actor in actors if actor in resource])
    if unit and f"/{unit}/" in f"/{resource}" and name_pattern(unit) == unit:
        # A unit's own folder, under a name that does not look generated.
        resource = f"/{resource}".replace(f"/{unit}/", "/*/")[1:]
    return Fault(rule, "resource", name_pattern(resource, branches))


@lru_cache(maxsize=1 << 12)
def digest(*parts: str) -> str:
    import hashlib  # slow to load, and a clean audit never needs it

    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:16]
