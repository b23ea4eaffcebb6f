"""The report for people: harm first, each finding a short proof."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from specaudit.auditor import Audit, Finding, ProofLine
from specaudit.errors import Problem
from specaudit.report.grouping import sections
from specaudit.report.layout import STYLES, Layout
from specaudit.report.summary import closing_text, rederive_sentence
from specaudit.rules import Kind
from specaudit.text import clip, counted, printable, series

_MOST_ERRORS = 20  # for one file
_WIDEST_COLUMN = 100  # past which a role follows its line rather than lining up


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    yield from findings_text(audit.findings, layout)
    yield from errors_text(audit.errors, layout)
    yield from closing_text(audit, layout)


def findings_text(findings: Sequence[Finding], layout: Layout) -> Iterator[str]:
    for section in sections(findings):
        for block in section.blocks:
            yield from block_text(block, layout)
            yield "\n"
        if section.folded:
            yield layout.labelled("and", _folded(section.folded), "bold") + "\n"


def block_text(block: Sequence[Finding], layout: Layout) -> Iterator[str]:
    """Findings that share a cause: their messages, then one proof, then what to do."""
    lead = block[0]
    alike: dict[tuple[Kind, str, str], list[str]] = {}
    for finding in block:
        place = f"line {finding.line}" if finding.file == lead.file else finding.place
        alike.setdefault((finding.kind, finding.rule, finding.message), []).append(place)
    for (kind, rule, message), places in alike.items():
        if len(block) > 1:
            times = f"{len(places)} times, at " if len(places) > 1 else ""
            message += f" ({times}{series(dict.fromkeys(places))})"
        yield layout.labelled(f"{kind}[{rule}]", message, STYLES[kind])
    unit = "" if lead.unit is None else f" (unit {clip(lead.unit)})"
    yield f"  {layout.paint('-->', 'blue')} {printable(lead.place + unit)}\n"
    yield from _proof(block, layout)
    for finding in {f.rederive: f for f in block if f.rederive}.values():
        sentence = rederive_sentence(finding.rederive, complete=finding.rederive_complete)
        yield layout.labelled("re-derive", sentence, "bold cyan", indent=2)
    for fix in dict.fromkeys(finding.fix for finding in block):
        yield layout.labelled("fix", fix, "bold green", indent=2)


def errors_text(errors: Sequence[Problem], layout: Layout) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for error in errors:
        seen[error.file] += 1
        if seen[error.file] <= _MOST_ERRORS or error.line is None:
            yield layout.labelled("error", str(error), STYLES["error"])
    for file, number in seen.items():
        if number > _MOST_ERRORS:
            more = f"{number:,} errors in all in {file}; --format concise lists them"
            yield layout.labelled("and", more)
    if errors:
        yield "\n"


def _proof(block: Sequence[Finding], layout: Layout) -> Iterator[str]:
    # A line keeps the role that it has in the worst finding.
    lines: dict[int, tuple[ProofLine, str]] = {}
    for finding in block:
        for line in finding.related:
            lines.setdefault(line.position, (line, "blue"))
        role_line, style = lines.get(finding.primary.position, (None, "blue"))
        if role_line is None or style == "blue":
            lines[finding.primary.position] = role_line or finding.primary, STYLES[finding.kind]
    ordered = [lines[position] for position in sorted(lines)]
    one_file = all(line.file == block[0].file for line, _ in ordered)
    rows = [
        [
            str(line.line) if one_file else f"{line.file}:{line.line}",
            line.actor,
            line.action,
            line.detail,
        ]
        for line, _ in ordered
    ]
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    margin = " " * (widths[0] + 3) + layout.paint(" │ ", "blue")
    for (line, style), (place, *cells) in zip(ordered, rows, strict=True):
        gutter = layout.paint(f"{' ' * (widths[0] + 3 - cell_len(place))}{place} │ ", "blue")
        text = "  ".join(
            c + " " * (w - cell_len(c)) for c, w in zip(cells, widths[1:], strict=True)
        )
        role = printable(line.role)
        under = margin + " " * (widths[1] + 2)
        if layout.width and widths[0] + 9 + cell_len(text + role) > layout.width:
            yield f"{gutter}{text.rstrip()}\n{under}{layout.paint(f'^ {role}', style)}\n"
        else:
            yield f"{gutter}{text}   {layout.paint(role, style)}\n"
        for label, where in (("at", line.at), ("in", line.origin)):
            if where is not None:
                yield f"{under}{layout.paint(printable(f'{label} {where[:400]}'), 'dim')}\n"


def _folded(findings: list[Finding]) -> str:
    rules = Counter(finding.rule for finding in findings)
    effects = {finding.effect: None for finding in findings if finding.effect is not None}
    files = len({finding.file for finding in findings})
    return (
        ", ".join(f"{count:,} more {rule}" for rule, count in rules.items())
        + (f" (of {series(effects)})" if effects else "")
        + (f" in {counted(files, 'file')}" if files > 1 else "")
        + "; --format concise lists them all"
    )
