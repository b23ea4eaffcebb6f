"""The rules, one module a family. To add one, write its function in that family's module."""

from collections.abc import Iterable

from specaudit.errors import UsageError, did_you_mean
from specaudit.rules import compensation, divergence, effect_class, key_scope, ledger, lifecycle
from specaudit.rules.rule import Breach, Family, Kind, Rule

__all__ = ["FAMILIES", "RULES", "Breach", "Family", "Kind", "Rule", "choose_rules", "rules_named"]

FAMILIES: dict[str, Family] = {
    module.family.name: module.family
    for module in (effect_class, key_scope, compensation, divergence, lifecycle, ledger)
}
RULES = {rule.name: rule for family in FAMILIES.values() for rule in family.rules}


def rules_named(name: str) -> list[Rule]:
    """The rule of that name, or the rules of that family."""
    name = name.strip().lower().replace("_", "-")
    if name in RULES:
        return [RULES[name]]
    if name in FAMILIES:
        return FAMILIES[name].rules
    hint = did_you_mean(name, [*RULES, *FAMILIES])
    raise UsageError(f"no rule or family is named {name!r}{hint}; `specaudit explain` lists them")


def choose_rules(select: Iterable[str] | None, ignore: Iterable[str]) -> list[Rule]:
    """The selected rules (all, by default) less the ignored. A name may be a list with commas."""
    chosen = (set(RULES) if select is None else _expand(select)) - _expand(ignore)
    if not chosen:
        raise UsageError("the selected and ignored rules leave none to check")
    return [rule for rule in RULES.values() if rule.name in chosen]


def _expand(names: Iterable[str]) -> set[str]:
    listed = names if isinstance(names, str) else ",".join(names)
    parts = filter(str.strip, listed.split(","))
    return {rule.name for part in parts for rule in rules_named(part)}
