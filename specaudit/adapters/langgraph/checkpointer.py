"""Reads an SQLite checkpointer's database as the facts that a recorder would have written."""

import os
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson

from specaudit.adapters.common.transcript import Transcript
from specaudit.adapters.langgraph.blobs import BlobError, Message, decode, messages_in, thaw
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.recorder.facts import Checkpoint, End, Fact, Run, ToolCall, Try
from specaudit.recorder.failures import errors_in
from specaudit.redact import plain

NOTHING_TO_AUDIT = (
    "the checkpoints hold no result of a tool call, so there is nothing to audit; "
    "`specaudit record` also sees tools that nodes call themselves"
)
_BLIND_SPOTS = (
    "retries, and what a resume ran again: a checkpointer keeps only each task's last result "
    "(`specaudit record` sees every try)",
    "tools that nodes call themselves, the Store, calls cut short by a crash, and the order of "
    "parallel calls",
)
_UNNAMED = "(not saved)"
_Facts = Iterator[tuple[int, Fact]]


@dataclass
class _Saved:
    """A row of `checkpoints`."""

    row: int
    thread: str
    namespace: str
    id: str
    parent: str | None
    source: str
    step: int
    successors: set[str] = field(default_factory=set)  # the sources of its children
    subgraphs: dict[str, list["_Saved"]] = field(default_factory=dict)  # by namespace
    is_told: bool = False


@dataclass
class _Writes:
    """What one task wrote."""

    row: int = 0
    path: str | None = None
    values: list[tuple[str, Any]] = field(default_factory=list)


def facts(path: str, transcript: Transcript) -> _Facts:
    """Each fact, with the number of the row that shows it. The user's files stay as they were."""
    for blind_spot in _BLIND_SPOTS:
        transcript.add_blind_spot(blind_spot)
    try:
        with ExitStack() as stack:
            yield from _Reader(_connect(path, stack), transcript).facts()
    except BlobError as error:
        transcript.report(
            Problem(display_name(path), None, f"{error}; use `specaudit record` instead")
        )
    except (sqlite3.Error, OSError, ValueError, TypeError, AttributeError, LookupError) as error:
        message = f"cannot read it as the database of LangGraph's SqliteSaver: {error}"
        transcript.report(Problem(display_name(path), None, message))


def _connect(path: str, stack: ExitStack) -> sqlite3.Connection:
    path, mode = os.path.realpath(path), "?immutable=1"
    # Newer rows may be only in the log beside it, and to replay that log is to write.
    if logs := [end for end in ("-wal", "-journal") if os.path.exists(path + end)]:
        copy = os.path.join(stack.enter_context(TemporaryDirectory()), "checkpoints")
        for end in ("", *logs):
            shutil.copyfile(path + end, copy + end)
        path, mode = copy, ""
    return stack.enter_context(closing(sqlite3.connect(Path(path).as_uri() + mode, uri=True)))


class _Reader:
    def __init__(self, database: sqlite3.Connection, transcript: Transcript) -> None:
        self._database = database
        self._transcript = transcript
        self._ids = map(str, count())
        self._saved: dict[tuple[str, str | None], _Saved] = {}
        self._asked: dict[tuple[str, str], tuple[str | None, dict[str, Any]]] = {}
        self._decoded: tuple[_Saved | None, dict[str, Any]] = None, {}
        columns = {column[1] for column in database.execute("PRAGMA table_info(writes)")}
        self._task_path = "task_path" if "task_path" in columns else "NULL"

    def facts(self) -> _Facts:
        roots: defaultdict[str, list[_Saved]] = defaultdict(list)
        nested = []
        for row, thread, namespace, id, parent, metadata in self._database.execute(
            "SELECT rowid, thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata "
            "FROM checkpoints ORDER BY checkpoint_id"
        ):
            about = orjson.loads(metadata or "{}")
            source, step = about.get("source", "loop"), int(about.get("step", 0))
            saved = _Saved(row, thread, namespace, id, parent, source, step)
            self._saved[thread, id] = saved
            if (thread, parent) in self._saved:
                self._saved[thread, parent].successors.add(saved.source)
            outer = {ns: at for ns, at in about.get("parents", {}).items() if ns != namespace}
            if namespace and outer:
                nested.append((saved, outer[max(outer, key=len)]))
            else:
                roots[thread].append(saved)
        for saved, holder in nested:
            if outer_saved := self._saved.get((saved.thread, holder)):
                outer_saved.subgraphs.setdefault(saved.namespace, []).append(saved)
            else:
                self._transcript.add_blind_spot("subgraphs whose parent's checkpoint was not saved")
        for checkpoints in roots.values():
            yield from self._graph(checkpoints, None)

    def _graph(self, checkpoints: list[_Saved], frame: str | None) -> _Facts:
        run, at = "", None
        for saved in checkpoints:
            if not run or saved.parent != at:
                if run:
                    yield saved.row, End(of=run, how="interrupted")
                run = next(self._ids)
                begun = Run(id=run, frame=frame, thread=saved.thread, start=saved.parent)
                begun.saver, begun.addressed = "SqliteSaver", True
                yield saved.row, begun
            state: dict[str, Any] = {}
            parent = self._saved.get((saved.thread, saved.parent))
            if saved.source == "loop" and parent and saved.step == parent.step + 1:
                yield from self._step(parent, run, saved.id, state)
            elif saved.source == "loop":
                yield from self._unsaved_steps(parent, saved, run)
            yield saved.row, Checkpoint(run=run, id=saved.id, source=saved.source, state=state)
            if "loop" not in saved.successors:
                yield from self._step(saved, run, None, {})
            at, saved.is_told = saved.id, True
        if run:
            yield checkpoints[-1].row, End(of=run, how="returned" if frame else "interrupted")

    def _step(self, start: _Saved, run: str, until: str | None, state: dict[str, Any]) -> _Facts:
        """The tasks that ran from a checkpoint. `state` gathers what they wrote."""
        tasks = self._tasks(start, is_finished=until is not None)
        subgraphs: defaultdict[str, list[list[_Saved]]] = defaultdict(list)
        for namespace, inner in start.subgraphs.items():
            task_id = namespace.rpartition(":")[2].partition("|")[0]
            subgraphs[task_id if ":" in namespace else ""].append(inner)
        for task_id in dict.fromkeys([*tasks, *subgraphs]):
            writes, frame = tasks.get(task_id, _Writes(start.row)), next(self._ids)
            yield writes.row, self._try(start, run, frame, task_id, writes)
            for inner in subgraphs.get(task_id, ()):
                yield from self._subgraph(inner, until, frame)
            has_subgraph = task_id in subgraphs or "" in subgraphs
            yield from self._calls(start.thread, start, writes, frame, has_subgraph)
            stopped = until is None and (not writes.values or _has_stopped(writes))
            yield writes.row, End(of=frame, how="interrupted" if stopped else "returned")
            if self._transcript.policy.speculation:
                state |= {k: plain(thaw(v)) for k, v in writes.values if "message" not in k}

    def _unsaved_steps(self, start: _Saved | None, end: _Saved, run: str) -> _Facts:
        """Under `durability="exit"`, or after pruning, only the new messages show what ran."""
        self._transcript.add_blind_spot(
            "subgraphs and fan-outs in steps whose checkpoints were not kept"
        )
        frame = next(self._ids)
        yield end.row, Try(id=frame, run=run, task=end.id, node=_UNNAMED)
        writes = _Writes(end.row, None, list(self._channels(end).items()))
        yield from self._calls(end.thread, start, writes, frame, has_subgraph=False)
        yield end.row, End(of=frame)

    def _subgraph(self, checkpoints: list[_Saved], until: str | None, frame: str) -> _Facts:
        """What a subgraph did before one of its parent's checkpoints, and has not been told yet."""
        fresh = [s for s in checkpoints if not s.is_told and (until is None or s.id < until)]
        yield from self._graph(fresh, frame)
        if not fresh and (told := [saved for saved in checkpoints if saved.is_told]):
            # Replayed, it found itself finished and handed back its old result.
            run, last = next(self._ids), told[-1]
            yield last.row, Run(id=run, frame=frame, thread=last.thread, start=last.id)
            yield last.row, End(of=run)

    def _tasks(self, start: _Saved, *, is_finished: bool) -> dict[str, _Writes]:
        tasks: defaultdict[str, _Writes] = defaultdict(_Writes)
        for row, task_id, path, channel, kind, blob in self._database.execute(
            f"SELECT rowid, task_id, {self._task_path}, channel, type, value FROM writes "
            "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ? ORDER BY rowid",
            (start.thread, start.namespace, start.id),
        ):
            # What `update_state` put in a node's mouth is stored as if that node had run.
            is_typed_in = "update" in start.successors and not (
                "__pregel_" in path if path is not None else is_finished
            )
            if not is_typed_in and task_id.strip("0-"):
                tasks[task_id].row, tasks[task_id].path = row, path
                tasks[task_id].values.append((channel, decode(kind, blob)))
        return tasks

    def _try(self, start: _Saved, run: str, frame: str, task_id: str, writes: _Writes) -> Try:
        fact = Try(id=frame, run=run, task=task_id, node=_UNNAMED)
        kind, _, which = (writes.path or "").partition(", ")
        if kind.endswith("pull"):
            fact.node = which
        elif kind.endswith("push") and (index := which.partition(",")[0]).isdecimal():
            match thaw(
                self._channels(start).get("__pregel_tasks", [])[int(index) : int(index) + 1],
                depth=1,
            ):
                case [[str(node), given, *_]]:
                    fact.node = node
                    if not messages_in([value for _, value in writes.values]):
                        fact.index, fact.input = int(index), plain(thaw(given))
        elif writes.path is None and writes.values and self._transcript.policy.speculation:
            raise BlobError("this database does not name its tasks' nodes, as [speculation] needs")
        return fact

    def _calls(
        self, thread: str, start: _Saved | None, writes: _Writes, frame: str, has_subgraph: bool
    ) -> _Facts:
        messages = messages_in([value for _, value in writes.values])
        self._note_requests(thread, messages)
        answers = [message for message in messages if message.get("type") == "tool"]
        if not answers or (has_subgraph and len(answers) < len(messages)):
            return  # a subgraph hands back messages whose calls its own checkpoints show
        held = list(self._channels(start).values()) if start else []
        if len(answers) < len(messages):  # old answers that are written again, or a refusal
            old = {message.get("tool_call_id") for message in messages_in(held)}
            answers = [a for a in answers if a["tool_call_id"] not in old and not _is_error(a)]
        else:
            self._note_requests(thread, messages_in(held, last=len(answers) + 50))
        for answer in answers:
            if (thread, answer["tool_call_id"]) not in self._asked:
                self._transcript.add_blind_spot(
                    "tool results whose request is not in the checkpoints"
                )
                continue
            message, request = self._asked[thread, answer["tool_call_id"]]
            secrets: list[str] = []
            call = ToolCall(id=next(self._ids), tool=request["name"], args={}, frame=frame)
            call.args, call.call_id = plain(thaw(request["args"]), secrets), request["id"]
            call.message = message
            yield writes.row, call
            yield writes.row, _end(call.id, answer, secrets)

    def _note_requests(self, thread: str, messages: list[Message]) -> None:
        for message in messages:
            for request in message.get("tool_calls") or ():
                self._asked[thread, request["id"]] = message.get("id"), request

    def _channels(self, saved: _Saved) -> dict[str, Any]:
        if self._decoded[0] is not saved:
            query = "SELECT type, checkpoint FROM checkpoints WHERE rowid = ?"
            checkpoint = decode(*self._database.execute(query, (saved.row,)).fetchone())
            self._decoded = saved, checkpoint.get("channel_values", {})
        return self._decoded[1]


def _has_stopped(writes: _Writes) -> bool:
    return all(name in ("__interrupt__", "__error__", "__resume__") for name, _ in writes.values)


def _is_error(answer: Message) -> bool:
    return answer.get("status") == "error"


def _end(call: str, answer: Message, secrets: list[str]) -> End:
    content = answer.get("content")
    if not _is_error(answer):
        return End(of=call, result=plain(thaw(content), secrets))
    is_refused = str(content).startswith("Error invoking tool") or "not a valid tool" in str(
        content
    )
    return End(of=call, how="raised", errors=errors_in(str(content)), unsent=is_refused)
