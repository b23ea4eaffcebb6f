"""The rules' manuals, for the terminal and as Markdown."""

import textwrap
from collections.abc import Iterable, Iterator

from specaudit.report.layout import STYLES, Layout
from specaudit.rules import FAMILIES, RULES, Family, Rule

_LEDGER_CAPTION = "With this export, given as `--ledger charge=FILE`:"
_HARM_AND_HAZARD = (
    "A harm says that the outside world ended up wrong. A hazard says that an invariant was "
    "broken, whether or not luck held this time. Both fail the gate. A harm that rests on an "
    "unknown outcome, a missing version or receipt, or an undecided branch is not `certain`, and "
    'its message says "may".'
)


def overview(families: Iterable[Family], layout: Layout) -> Iterator[str]:
    """A line a rule."""
    width = max(map(len, RULES))
    for family in families:
        yield layout.labelled(family.name, family.invariant)
        for rule in family.rules:
            kind = layout.paint(f"{rule.kind:6}", STYLES[rule.kind])
            yield f"  {rule.name:{width}}  {kind}  {rule.manual.summary}\n"
        yield "\n"
    yield (
        _fill(f"{_HARM_AND_HAZARD} `specaudit explain RULE` shows one rule's manual.", layout)
        + "\n"
    )


def page(rule: Rule, layout: Layout) -> Iterator[str]:
    """One rule's manual."""
    manual = rule.manual
    yield layout.labelled(f"{rule.kind}[{rule.name}]", manual.summary, STYLES[rule.kind])
    yield layout.labelled("family", f"{rule.family} ({FAMILIES[rule.family].invariant})", "dim")
    for paragraph in manual.body.split("\n\n"):
        yield f"\n{_fill(paragraph, layout)}\n"
    if manual.ledger is not None:
        yield f"\n{layout.paint(_LEDGER_CAPTION, 'bold')}\n{textwrap.indent(manual.ledger, '  ')}"
    for title, journal in (("This fails:", manual.failing), ("This passes:", manual.fixed)):
        yield f"\n{layout.paint(title, 'bold')}\n{textwrap.indent(journal, '  ')}"


def markdown(rules: Iterable[Rule]) -> Iterator[str]:
    """These rules' manuals as one page. With all of them, it is docs/rules.md."""
    rules = list(rules)
    yield "<!-- Written by `specaudit explain --markdown`, from each rule's docstring. -->\n"
    yield f"# The rules\n\n{_fill(_HARM_AND_HAZARD)}\n\n"
    yield "[The journal format](journal.md) defines the words used here. Attempts include failed\n"
    yield "ones unless a rule says otherwise, but a failed attempt holds nothing.\n\n"
    yield "| rule | family | kind | reported when |\n|---|---|---|---|\n"
    for rule in rules:
        link = f"[{rule.name}](#{rule.name})"
        yield f"| {link} | {rule.family} | {rule.kind} | {rule.manual.summary} |\n"
    for name in dict.fromkeys(rule.family for rule in rules):
        yield f"\n## {name}\n\nThe invariant: {FAMILIES[name].invariant}.\n"
        for rule in rules:
            if rule.family == name:
                yield f"\n### {rule.name}\n\n{rule_markdown(rule)}"


def rule_markdown(rule: Rule) -> str:
    manual = rule.manual
    export = "" if manual.ledger is None else f"{_LEDGER_CAPTION}\n\n```csv\n{manual.ledger}```\n\n"
    return (
        f"**{rule.kind.capitalize()}.** {manual.summary}\n\n{manual.body}\n\n{export}"
        f"This fails:\n\n```json\n{manual.failing}```\n\n"
        f"This passes:\n\n```json\n{manual.fixed}```\n"
    )


def _fill(paragraph: str, layout: Layout | None = None) -> str:
    return textwrap.fill(
        paragraph, min((layout and layout.width) or 100, 100), break_on_hyphens=False
    )
