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
from specaudit.files import display_name, read_head, read_lines, unreadable
from specaudit.journal.json_values import NOT_TEXT
from specaudit.journal.spelling import letters
from specaudit.redact import as_text, encodable
from specaudit.text import clip, series

# A call that is `cancelled` was applied if the journal undid it, and otherwise never was.
Status = Literal["applied", "not applied", "cancelled", "pending"]
_Rows = Iterator[tuple[int, Sequence[str]]]  # the wanted cells of each, with its line

_STATUSES: dict[Status, str] = {
    "applied": "ok success successful succeeded complete completed done applied created accepted "
    "approved authorized captured uncaptured paid settled posted processed confirmed active held "
    "authorised sentforsettle submittedforsettlement settling cleared requirescapture "
    "refunded partiallyrefunded disputed chargeback reversed released "
    "send sent delivery delivered undelivered notdelivered opened read click clicked bounce "
    "bounced complaint complained spamreport unsubscribe unsubscribed true yes",
    "not applied": "failed failure error errored declined rejected refused denied blocked dropped "
    "reject processordeclined gatewayrejected requirespaymentmethod incomplete unpaid false no",
    "cancelled": "canceled cancelled void voided expired",
    "pending": "pending processing queued sending scheduled deferred intransit requiresaction",
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_MOST_LISTED = 20
_LONGEST_ROW = 1 << 16  # of indented JSON, within which the next row is looked for
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+")
_TOTAL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum)(?:\W*$|(?P<more>[\s:]))")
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
    status_word: str
    status: Status
    args: tuple[str, ...]
    is_taken: bool = False  # by a call of the journal

    @property
    def is_applied(self) -> bool:
        return self.status == "applied"


class Export:
    """The rows of one file, under the columns that the configuration names."""

    def __init__(self, effect: str, path: str, columns: LedgerPolicy) -> None:
        self.effect = effect
        self.name = display_name(path)
        self.columns = columns
        self.entries: list[Entry] = []  # one for each receipt
        self.by_receipt: dict[str, Entry] = {}
        args = columns.args.values() if isinstance(columns.args, dict) else columns.args
        times = columns.time if isinstance(columns.time, list) else [columns.time]
        self._wanted = [columns.receipt, columns.key, columns.status, *args, *times, *columns.where]
        self._wanted_letters = {_letters(name) for name in self._wanted if name}
        self._decimal_mark = "."
        try:
            is_json = read_head(path).lstrip().startswith(("{", "["))
        except OSError as error:
            _raise(unreadable(path, error))
        rows = self._json(path) if is_json else self._csv(path)
        self._add(self._of_this_effect(rows) if columns.where else rows)

    def refuse(self, line: int | None, message: str) -> NoReturn:
        _raise(Problem(self.name, line, message))

    def _of_this_effect(self, rows: _Rows) -> _Rows:
        """The rows that `where` picks, without its columns."""
        where = self.columns.where
        wanted = [{*map(_letters, [w] if isinstance(w, str) else w)} for w in where.values()]
        others: dict[str, None] = {}
        is_picked = False
        for line, cells in rows:
            held = cells[-len(where) :]
            if all(_letters(cell) in words for cell, words in zip(held, wanted, strict=True)):
                is_picked = True
                yield line, cells[: -len(where)]
            elif len(others) < _MOST_LISTED:
                others[repr(" and ".join(held))] = None
        if others and not is_picked:
            self.refuse(None, f"no row fits `where`; they have {series(others, _MOST_LISTED)}")

    def _add(self, rows: _Rows) -> None:
        statuses: dict[str, tuple[str, Status]] = {}
        count = len(self.columns.args)
        for line, cells in rows:
            receipt, key, word, *rest = map(str.strip, cells)
            args, time = rest[:count], " ".join(rest[count:]).strip()
            if not (receipt or key or any(args)):
                continue
            if not (joined := "".join(cells)).isascii() and encodable(joined) != joined:
                self.refuse(line, NOT_TEXT)
            if "E+" in receipt and _ROUNDED.fullmatch(receipt):
                self.refuse(line, f"a spreadsheet has rounded the id to {receipt}; export it again")
            if word not in statuses:
                statuses[word] = word, self._status(line, word)
            word, status = statuses[word]  # one copy of the word, and not a million
            values = tuple([comparable(arg, self._decimal_mark) for arg in args]) if args else ()
            entry = Entry(line, receipt, key, time, word, status, values)
            first = self.by_receipt.setdefault(receipt, entry) if receipt else entry
            if first is entry:
                self.entries.append(entry)
            elif entry.is_applied or first.status == "pending":
                # A mail has a row for each event: sent, delivered, opened.
                first.status_word, first.status = word, status

    def _status(self, line: int, word: str) -> Status:
        meanings: list[tuple[Status, list[str]]] = [
            ("not applied", self.columns.not_applied),
            ("applied", [*self.columns.applied, ""]),
            *((status, words.split()) for status, words in _STATUSES.items()),
        ]
        fitting = [status for status, words in meanings if _letters(word) in map(_letters, words)]
        if not fitting:
            self.refuse(
                line,
                f"is a call with the status {clip(word)!r} applied? List it under applied or "
                f"not_applied in [effects.{self.effect}.ledger]",
            )
        return fitting[0]

    def _csv(self, path: str) -> _Rows:
        lines = (f"{line}\n" for _, run in read_lines(path, _raise) for line in run)
        head = list(islice(lines, _MOST_TITLE_LINES))
        above, separator, header = self._header(head)
        if separator == ";":
            self._decimal_mark = ","
        # A column that is not named is read from an empty cell, added to each row.
        places = [-1 if place is None else place for place in self._find(header)]
        pick, id_columns = itemgetter(*places), places[:2]
        reader = csv.reader(chain(head[above + 1 :], lines), delimiter=separator, strict=True)
        width, done = len(header), above + 1
        try:
            for cells in reader:
                line, done = done + 1, above + 1 + reader.line_num
                if len(cells) != width:
                    if any(cells[width:]):
                        self.refuse(line, f"the row has {len(cells)} cells, and the header {width}")
                    cells += [""] * (width - len(cells))
                if cells != header and not _is_footer(cells, id_columns):
                    cells.append("")
                    yield line, pick(cells)
        except csv.Error as error:
            self.refuse(done + 1, f"bad CSV: {error}")

    def _header(self, head: list[str]) -> tuple[int, str, list[str]]:
        """The line and separator that give most of the wanted columns, or else the most cells."""
        tries = [
            (number, separator, next(csv.reader([line[:100_000]], delimiter=separator), []))
            for number, line in enumerate(head)
            for separator in _SEPARATORS
        ]
        if not any(cells for *_, cells in tries):
            self.refuse(None, "the export is empty")
        wanted = self._wanted_letters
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
                advice = f"name the columns in [effects.{self.effect}.ledger]"
                self.refuse(None, f"{lack} named {name!r}; it has {listed or 'none'}; {advice}")
            places.append(found[0] if found else None)
        return places

    def _json(self, path: str) -> _Rows:
        objects = self._objects(path)
        # An export leaves out empty fields, so any of its first rows may show a column.
        head = list(islice(objects, 1000))
        paths = list(dict.fromkeys(path for _, row in head for path in _paths(row)))
        places = self._find([".".join(path) for path in paths]) if head else []
        for line, row in chain(head, objects):
            yield line, ["" if at is None else cell_at(row, paths[at]) or "" for at in places]

    def _objects(self, path: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row with its line: of an array, of a page such as {"data": [...]}, or on its own."""
        has_more = False
        for document in documents(path, _raise):
            value, source, line = document.value, document.text, document.line
            rows = value if isinstance(value, list) else self._page(value)
            has_more = isinstance(value, dict) and value.get("has_more") is True
            start, is_spread = 0, "\n" in source
            for row in rows:
                if not isinstance(row, dict):
                    self.refuse(line, "expected an object for each row")
                if is_spread:
                    mark = next((f'"{v}"' for v in row.values() if isinstance(v, str)), "{")
                    found = max(source.find(mark, start, start + _LONGEST_ROW), start)
                    line, start = line + source.count("\n", start, found), found + 1
                yield line, row
        if has_more:
            self.refuse(None, "this is one page of the export (has_more is true); add the others")

    def _page(self, value: Any) -> list[Any]:
        if not isinstance(value, dict):
            return [value]
        lists = [
            v for v in value.values() if isinstance(v, list) and isinstance([*v[:1], {}][0], dict)
        ]
        is_row = self._wanted_letters <= {_letters(".".join(path)) for path in _paths(value)}
        return [value] if is_row or not lists else max(lists, key=len)


def _raise(problem: Problem) -> NoReturn:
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


def _is_footer(cells: list[str], id_columns: list[int]) -> bool:
    """Whether this is a total, or a remark that has its row to itself."""
    if total := _TOTAL.match(cells[0]):
        # A real row may begin with a name such as "Total Fitness".
        has_id = any(cells[column] for column in id_columns if column > 0)
        return not total["more"] or ("" in cells and not has_id)
    is_alone = len(cells) > 1 and not (cells[1] or any(cells[2:]))
    return is_alone and not _ID.fullmatch(cells[0].strip())


def _paths(row: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, value in row.items():
        if isinstance(value, dict) and len(above) < 8:
            yield from _paths(value, (*above, name))
        else:
            yield (*above, name)


def cell_at(value: Any, path: Iterable[str]) -> str | None:
    """What nested objects hold under these names, as text."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return None if value is None else as_text(value)
