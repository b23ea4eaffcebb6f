"""A job summary. Users' text stands only in code, where Markdown does not read it."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from specaudit.auditor import Audit
from specaudit.report.grouping import Block, by_fingerprint, sections, within
from specaudit.report.layout import Layout
from specaudit.report.source_paths import Places
from specaudit.report.summary import grounds_text, verdict_sentence
from specaudit.report.text import block_text, errors_text
from specaudit.report.trials import grid
from specaudit.text import clip, counted, printable

# GitHub drops a summary over 1 MiB. In bytes, these add up to less, with the table.
_PROOF_BUDGET = 500_000
_LIST_BUDGET = 100_000  # for the errors, and again for the closing lines
_MOST_ROWS = 50
_LAYOUT = Layout(width=110)  # code does not wrap by itself
_BACKTICKS = re.compile("`+")


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    sentence = verdict_sentence(audit)
    yield f"## specaudit: {audit.verdict}\n\n{sentence[0].upper()}{sentence[1:]}.\n\n"
    if audit.errors:
        yield f"### Could not be audited\n\n{_fenced(errors_text(audit.errors, _LAYOUT))}"
    if audit.findings:
        yield from _table(audit)
        yield from _proofs(audit)
    if audit.trials:
        yield from _trials(audit)
    if grounds := list(grounds_text(audit, _LAYOUT)):
        yield f"### What this rests on\n\n{_fenced(grounds)}"


def _table(audit: Audit) -> Iterator[str]:
    groups, places = by_fingerprint(audit.findings), Places()
    yield "| kind | rule | about | findings | first at |\n|---|---|---|--:|---|\n"
    for (kind, fingerprint), findings in islice(groups.items(), _MOST_ROWS):
        path, line = places.of(findings[0].primary)
        about = f"{fingerprint.topic} {_cell(fingerprint.pattern)}"
        place = _cell(f"{path}:{line}")
        yield f"| {kind} | {fingerprint.rule} | {about} | {len(findings):,} | {place} |\n"
    if len(groups) > _MOST_ROWS:
        yield f"\nAnd {counted(len(groups) - _MOST_ROWS, 'more kind')} of fault.\n"
    yield "\n"


def _trials(audit: Audit) -> Iterator[str]:
    header, rows = grid(audit.trials)
    yield f"### What was tried\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|\n"
    for call, at, *outcomes in rows[:_MOST_ROWS]:
        yield f"| {_cell(call)} | {at and _cell(at)} | {' | '.join(outcomes)} |\n"
    more = len(rows) - _MOST_ROWS
    yield f"\nAnd {counted(more, 'more call')}.\n\n" if more > 0 else "\n"


def _proofs(audit: Audit) -> Iterator[str]:
    blocks = [block for section in sections(audit.findings) for block in section.blocks]
    proofs = list(within(_PROOF_BUDGET, map(_proof, blocks), str))
    yield from proofs
    shown = sum(len(same) for block in blocks[: len(proofs)] for same in block)
    if left_out := len(audit.findings) - shown:
        yield f"And {counted(left_out, 'more finding')}; `--format concise` lists them all.\n\n"


def _proof(block: Block) -> str:
    rules = ", ".join(dict.fromkeys(same[0].rule for same in block))
    return f"### {block[0][0].kind.capitalize()}: {rules}\n\n{_fenced(block_text(block, _LAYOUT))}"


def _fenced(lines: Iterable[str]) -> str:
    content = "".join(lines).rstrip().encode()
    text = content[:_LIST_BUDGET].decode(errors="ignore")
    if len(content) > _LIST_BUDGET:
        text += "\n… cut short here; --format concise has the rest"
    text = _BACKTICKS.sub(lambda run: run[0][:100], text)  # or the fence would be as long
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}\n\n"


def _cell(text: str) -> str:
    text = printable(clip(text)).replace("|", "\\|")
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in _BACKTICKS.findall(text))])
