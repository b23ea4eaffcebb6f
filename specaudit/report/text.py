"""The report for people: harm first, each finding a short proof."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from specaudit.auditor import Audit, Finding, ProofLine
from specaudit.errors import Problem
from specaudit.report.grouping import Block, sections
from specaudit.report.layout import STYLES, Layout, aligned, column_widths, width_of
from specaudit.report.summary import chains, closing_text, rederive_sentence
from specaudit.report.trials import trials_text
from specaudit.text import clip, counted, printable, series

if TYPE_CHECKING:
    from specaudit.trace.story import TraceStep

_MOST_ERRORS = 20  # for one file
_MOST_REPEATS = 3  # of one finding, whose lines are all in the proof
_WIDEST_COLUMN = 100  # past which a role follows its line rather than lining up
_RELATED = "blue"  # the style of a line that is not at fault


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    yield from findings_text(audit.findings, layout)
    yield from trials_text(audit, layout)
    yield from errors_text(audit.errors, layout)
    yield from closing_text(audit, layout)


def findings_text(findings: Sequence[Finding], layout: Layout) -> Iterator[str]:
    for section in sections(findings):
        for block in section.blocks:
            yield from block_text(block, layout)
            yield "\n"
        if section.folded:
            yield layout.labelled("and", _folded(section.folded), "bold") + "\n"


def block_text(block: Block, layout: Layout) -> Iterator[str]:
    """Findings about one subject. The worst leads, with the proof; each has its own fix."""
    lead, fixes = block[0][0], list(dict.fromkeys(same[0].fix for same in block))
    groups = sorted(block, key=lambda same: (-same[0].severity, fixes.index(same[0].fix)))
    yield _headline(groups[0], layout)
    is_made_up = lead.fault and lead.unit == "provoked"  # `provoke` puts its proofs in that unit
    unit = "" if lead.unit is None or is_made_up else f" (unit {clip(lead.unit)})"
    yield f"  {layout.paint('-->', _RELATED)} {printable(lead.place + unit)}\n"
    yield from _proof([finding for same in groups for finding in _examples(same)], layout)
    yield from _advice(groups[0], None, layout, indent=2)
    for above, same in pairwise(groups):
        yield _headline(same, layout, under=lead)
        yield from _advice(same, above[0], layout, indent=4)


def _headline(same: list[Finding], layout: Layout, under: Finding | None = None) -> str:
    first, file = same[0], (under or same[0]).file
    message = first.message
    if under or len(same) > 1:
        places = dict.fromkeys(
            f"line {finding.line}" if finding.file == file else finding.place
            for finding in _examples(same)
        )
        if len(same) > _MOST_REPEATS:
            message += f" ({len(same):,} times; the first and the last are shown)"
        elif len(same) > 1:
            message += f" ({len(same)} times, at {series(places)})"
        else:
            message += f" ({series(places)})"
    label = f"{first.kind}[{first.rule}]"
    return layout.labelled(label, message, STYLES[first.kind], indent=2 if under else 0)


def _examples(same: list[Finding]) -> list[Finding]:
    return same if len(same) <= _MOST_REPEATS else [same[0], same[-1]]


def _advice(
    same: list[Finding], above: Finding | None, layout: Layout, indent: int
) -> Iterator[str]:
    """Who must be run again, the fix and the replay, but for what the finding `above` has said."""
    for finding in {f.rederive: f for f in _examples(same) if f.rederive}.values():
        if above is None or finding.rederive != above.rederive:
            yield layout.labelled("re-derive", rederive_sentence(finding), "bold cyan", indent)
            # The sentence above already tells a chain of two.
            for chain in chains(finding, most=3, shortest=3):
                yield layout.labelled("chain", chain, "bold cyan", indent)
    fix = "the same" if above is not None and above.fix == same[0].fix else same[0].fix
    yield layout.labelled("fix", fix, "bold green", indent)
    if (replay := same[0].replay) and (above is None or above.replay != replay):
        # A command stays on one line, so that it can be pasted.
        yield layout._replace(width=None).labelled("replay", replay, "bold cyan", indent)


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
    """The journal's lines, in columns, each with its role."""
    lines = _styled_lines(block)
    places = _short_places([line for line, _ in lines], block[0].file)
    rows = [
        [printable(cell) for cell in (place, line.actor, line.action, line.detail)]
        for place, (line, _) in zip(places, lines, strict=True)
    ]
    place_width, *widths = column_widths(rows, _WIDEST_COLUMN)
    under = " " * (place_width + 3) + layout.paint(" │ ", _RELATED) + " " * (widths[0] + 2)
    for (line, style), (place, *cells) in zip(lines, rows, strict=True):
        gutter = layout.paint(f"{aligned([place], [place_width + 3], right=[0])} │ ", _RELATED)
        text, role = aligned(cells, widths), printable(line.role)
        if layout.width and place_width + 9 + width_of(text + role) > layout.width:
            yield f"{gutter}{text.rstrip()}\n{under}{layout.paint(f'^ {role}', style)}\n"
        else:
            yield f"{gutter}{text}   {layout.paint(role, style)}\n"
        for label, where in whereabouts(line):
            yield f"{under}{layout.paint(printable(f'{label} {where}'), 'dim')}\n"


def whereabouts(line: "ProofLine | TraceStep") -> list[tuple[str, str]]:
    """The code that made a line, and its place in another tool's record, each with its label."""
    places = {"at": line.at, "in": line.origin}
    return [(label, clip(where, 400)) for label, where in places.items() if where is not None]


def _styled_lines(block: Sequence[Finding]) -> list[tuple[ProofLine, str]]:
    """Each line once, in order. It keeps the role that it has in the worst finding."""
    lines: dict[int, ProofLine] = {}
    styles: dict[int, str] = {}
    for finding in block:
        for line in (*finding.related, finding.primary):
            lines.setdefault(line.position, line)
        styles.setdefault(finding.primary.position, STYLES[finding.kind])
    return [(lines[position], styles.get(position, _RELATED)) for position in sorted(lines)]


def _short_places(lines: Sequence[ProofLine], file: str) -> list[str]:
    """Where each line is, without what it shares with `file`, which stands under the headline."""
    if all(line.file == file for line in lines):
        return [str(line.line) for line in lines]
    folder = file[: file.rfind("/") + 1]
    if not all(line.file.startswith(folder) for line in lines):
        folder = ""
    return [f"{line.file.removeprefix(folder)}:{line.line}" for line in lines]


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
