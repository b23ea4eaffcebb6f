"""Reads a service's export, as CSV or JSON, however a dashboard or a spreadsheet saved it."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Literal, NoReturn

from msgspec import Struct

from specaudit.adapters.common.json_files import documents
from specaudit.config.policy import LedgerPolicy
from specaudit.errors import Problem, UsageError
from specaudit.files import display_name, read_head, read_lines
from specaudit.journal.spelling import letters
from specaudit.redact import as_text, encodable
from specaudit.text import clip

# A call that is `cancelled` was applied if the journal undid it, and otherwise never was.
Status = Literal["applied", "not applied", "cancelled", "pending"]

_STATUSES: dict[Status, str] = {
    "applied": "ok success successful succeeded complete completed done applied created accepted "
    "approved authorized captured uncaptured paid settled posted processed confirmed active held "
    "refunded partiallyrefunded disputed reversed released sent delivered opened clicked bounced "
    "true yes",
    "not applied": "failed failure error errored declined rejected refused denied blocked dropped "
    "incomplete unpaid false no",
    "cancelled": "canceled cancelled void voided expired",
    "pending": "pending processing queued scheduled deferred intransit",
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+")
_TOTAL = re.compile(r"(?i)(grand |sub)?totals?\b|sum\b")
_ID = re.compile(r"\S*\w\S*")
_AMOUNTS = {
    ".": re.compile(r"[$€£¥]? ?(-?\d{1,3}(,\d{3})+|-?0|-?[1-9]\d*)(\.\d+)? ?[$€£¥]?"),
    ",": re.compile(r"[$€£¥]? ?(-?\d{1,3}([. ]\d{3})+|-?0|-?[1-9]\d*)(,\d+)? ?[$€£¥]?"),
}


class Entry(Struct, eq=False, gc=False):
    """One row of an export. What it lacks is empty."""

    line: int
    receipt: str
    key: str
    time: str
    status: str
    args: tuple[str, ...]


class Export:
    """The rows of one file, under the columns that the configuration names."""

    def __init__(self, effect: str, path: str, columns: LedgerPolicy) -> None:
        self.name = display_name(path)
        self.columns = columns
        args = columns.args
        self.arg_names = list(args)
        self._effect = effect
        self._wanted = [columns.receipt, columns.key, columns.time, columns.status]
        self._wanted += args.values() if isinstance(args, dict) else args
        self._decimal_mark = "."
        self._statuses: dict[str, Status] = {"": "applied"}
        for status, words in _STATUSES.items():
            self._statuses.update(dict.fromkeys(words.split(), status))
        self._statuses.update(dict.fromkeys(map(_letters, columns.applied), "applied"))
        self._statuses.update(dict.fromkeys(map(_letters, columns.not_applied), "not applied"))
        try:
            is_json = read_head(path).lstrip().startswith(("{", "["))
        except OSError as error:
            raise UsageError(f"{self.name}: cannot read it: {error.strerror}") from None
        self.entries = list(self._entries(self._json(path) if is_json else self._csv(path)))

    def status(self, entry: Entry) -> Status:
        return self._statuses[_letters(entry.status)]

    def refuse(self, line: int | None, message: str) -> NoReturn:
        raise UsageError(str(Problem(self.name, line, message)))

    def _entries(self, rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Entry]:
        seen_statuses: set[str] = set()
        for line, cells in rows:
            receipt, key, time, status, *args = map(str.strip, cells)
            if not (receipt or key or any(args)):
                continue
            if not all(map(str.isascii, cells)) and encodable(joined := "".join(cells)) != joined:
                self.refuse(line, "the bytes are not UTF-8 text; save the file as UTF-8")
            if status not in seen_statuses:
                self._check_status(line, status)
                seen_statuses.add(status)
            if "E+" in receipt and _ROUNDED.fullmatch(receipt):
                self.refuse(line, f"a spreadsheet has rounded the id to {receipt}; export it again")
            values = tuple([comparable(arg, self._decimal_mark) for arg in args]) if args else ()
            yield Entry(line, receipt, key, time, status, values)

    def _check_status(self, line: int, status: str) -> None:
        if _letters(status) not in self._statuses:
            self.refuse(
                line,
                f"is a call with the status {clip(status)!r} applied? List it under applied or "
                f"not_applied in [effects.{self._effect}.ledger]",
            )

    def _csv(self, path: str) -> Iterator[tuple[int, Sequence[str]]]:
        runs = read_lines(path, self._raise)
        lines = (f"{line}\n" for _, run in runs for line in run)
        head = list(islice(lines, _MOST_TITLE_LINES))
        above, separator, header = self._header(head)
        if separator == ";":
            self._decimal_mark = ","
        # A column that is not named is read from an empty cell, added to each row.
        pick = itemgetter(*(-1 if i is None else i for i in self._find(header)))
        reader = csv.reader(chain(head[above + 1 :], lines), delimiter=separator, strict=True)
        width, done = len(header), above + 1
        try:
            for cells in reader:
                line, done = done + 1, above + 1 + reader.line_num
                if len(cells) != width:
                    if any(cells[width:]):
                        self.refuse(line, f"the row has {len(cells)} cells, and the header {width}")
                    cells += [""] * (width - len(cells))
                if cells != header and not _is_footer(cells):
                    cells.append("")
                    yield line, pick(cells)
        except csv.Error as error:
            self.refuse(done + 1, f"bad CSV: {error}")

    def _header(self, head: list[str]) -> tuple[int, str, list[str]]:
        """The line and separator that give most of the wanted columns, or else the most cells."""
        wanted = {_letters(name) for name in self._wanted if name}
        tries = [
            (number, separator, next(csv.reader([line[:100_000]], delimiter=separator), []))
            for number, line in enumerate(head)
            for separator in _SEPARATORS
        ]
        if not any(cells for *_, cells in tries):
            self.refuse(None, "the export is empty")
        return max(tries, key=lambda t: (len(wanted & set(map(_letters, t[2]))), len(t[2])))

    def _find(self, header: Sequence[str]) -> list[int | None]:
        """The place of each wanted column, in any letter case and spacing."""
        places: list[int | None] = []
        for name in self._wanted:
            found = [
                i for i, cell in enumerate(header) if name and _letters(cell) == _letters(name)
            ]
            if len(found) > 1:
                found = [i for i in found if header[i].strip() == name] or found
            if name and len(found) != 1:
                listed = ", ".join(repr(clip(cell)) for cell in header[:100] if cell)
                lack = "several columns are" if found else "no column is"
                advice = f"name the columns in [effects.{self._effect}.ledger]"
                self.refuse(None, f"{lack} named {name!r}; it has {listed or 'none'}; {advice}")
            places.append(found[0] if found else None)
        return places

    def _json(self, path: str) -> Iterator[tuple[int, Sequence[str]]]:
        objects = list(self._objects(path))
        # An export leaves out empty fields, so any of its first rows may show a column.
        paths = list(dict.fromkeys(p for _, row in objects[:1000] for p in _paths(row)))
        places = self._find([".".join(path) for path in paths]) if objects else []
        columns = [() if place is None else paths[place] for place in places]
        return ((line, [_cell(row, column) for column in columns]) for line, row in objects)

    def _objects(self, path: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row with its line: of an array, of a page such as {"data": [...]}, or on its own."""
        has_more = False
        for value, source, line in documents(path, self._raise):
            rows = value if isinstance(value, list) else self._page(value)
            has_more = isinstance(value, dict) and value.get("has_more") is True
            start = 0
            for row in rows:
                if not isinstance(row, dict):
                    self.refuse(line, "expected an object for each row")
                if "\n" in source:
                    mark = next((f'"{v}"' for v in row.values() if isinstance(v, str)), "{")
                    found = max(source.find(mark, start), start)
                    line, start = line + source.count("\n", start, found), found + 1
                yield line, row
        if has_more:
            self.refuse(None, "this is one page of the export (has_more is true); add the others")

    def _page(self, value: Any) -> list[Any]:
        if not isinstance(value, dict):
            return [value]
        wanted = {_letters(name) for name in self._wanted if name}
        lists = [
            v for v in value.values() if isinstance(v, list) and isinstance([*v[:1], {}][0], dict)
        ]
        if wanted <= {_letters(".".join(path)) for path in _paths(value)} or not lists:
            return [value]
        return max(lists, key=len)

    @staticmethod
    def _raise(problem: Problem) -> None:
        raise UsageError(str(problem))


@lru_cache(maxsize=1 << 16)
def comparable(value: str, decimal_mark: str = ".") -> str:
    """An arg or a cell, in a form that is equal however it was written: 12.50 is 12.5."""
    for mark in dict.fromkeys((decimal_mark, ".", ",")):
        if _AMOUNTS[mark].fullmatch(value):
            digits = re.sub(rf"[^\d{mark}-]", "", value).replace(",", ".")
            return format(Decimal(digits).normalize(), "f") if len(digits) < 28 else digits
    return value.strip().casefold()


@lru_cache(maxsize=1 << 10)
def _letters(name: str) -> str:
    return letters(unicodedata.normalize("NFKC", name)).casefold()


def _is_footer(cells: list[str]) -> bool:
    """Whether this is a total, or a remark that has its row to itself."""
    is_alone = len(cells) > 1 and not (cells[1] or any(cells[2:]))
    return bool(_TOTAL.match(cells[0]) or (is_alone and not _ID.fullmatch(cells[0].strip())))


def _paths(row: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, value in row.items():
        if isinstance(value, dict) and len(above) < 8:
            yield from _paths(value, (*above, name))
        else:
            yield (*above, name)


def _cell(row: dict[str, Any], path: tuple[str, ...]) -> str:
    value: Any = row if path else None
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return "" if value is None else as_text(value)
