"""Reads an SQLite checkpointer's database as the facts that a recorder would have written.

The `checkpoints` table holds the state after each step, and `writes` holds what each task of the
next step wrote. Neither records calls, so a call is inferred from each new message of a tool.
"""

import os
import re
import shutil
import sqlite3
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import chain, count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson
from msgspec import Struct
from msgspec.structs import replace

from specaudit.adapters.common.transcript import Place, Transcript
from specaudit.adapters.record.answers import (
    Answer,
    Answers,
    Position,
    Timeline,
    add_what_the_model_saw,
    end_of,
    shows_a_call,
)
from specaudit.adapters.record.blobs import BlobError, decode, unpacked
from specaudit.adapters.record.model import Facts
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.journal.events import Note
from specaudit.recorder.facts import Checkpoint, End, Fact, How, Run, ToolCall, Try
from specaudit.recorder.failures import errors_in
from specaudit.redact import as_text, comparable, digest

NOTHING_TO_AUDIT = (
    "the checkpoints hold no message of a model or a tool, so there is nothing to audit; "
    "`specaudit record` also sees tools that nodes call themselves"
)
_BLIND_SPOTS = (
    "retries, and what a node did before it paused: a checkpointer keeps each task's last result "
    "(`specaudit record` sees every try)",
    "tools that nodes call themselves, the Store, calls cut short by a crash, and the order of "
    "parallel calls",
)
_COPY_THE_LOG = "if it was copied while in use, its newest rows are in the -wal file beside it"
_UNSAVED = (
    "inputs, subgraphs, fan-outs and trimmed messages in steps whose checkpoints were not kept "
    '(durability="sync" keeps them all)'
)
_UNNAMED = "(not saved)"
_STOPS = ("__interrupt__", "__error__", "__error_source_node__", "__resume__")
_TRIGGER = "branch:to:"
# Middleware answers for a tool that did not run, as when a person rejects the call.
_HOOK = re.compile(r"^__start__$|\.(before|after)_(model|agent)$")
_TOOL_NODE = re.compile(r"(?i)((call|run|execute)_?)?tools?(_?node)?|action")


class _Saved(Struct, eq=False):
    """A row of `checkpoints`."""

    row: int
    thread: str
    namespace: str
    id: str
    parent: str | None
    source: str
    step: int
    # The checkpoint after its tasks ran. Its other children are forks, updates or new inputs.
    successor: "_Saved | None" = None
    was_updated: bool = False  # one of those children is `update_state`'s
    position: Position | None = None  # its own, or for a subgraph's, that of its parent's step
    sent_to: dict[str, list[str]] = {}  # the nodes that led to each node
    subgraphs: dict[str, list["_Saved"]] = {}  # by namespace

    def add_child(self, child: "_Saved") -> None:
        self.was_updated |= child.source == "update"
        if child.source == "loop":
            made = filter(None, (self.successor, child))
            self.successor = min(made, key=lambda one: one.step != self.step + 1)


class _Writes(Struct):
    """What one task wrote."""

    row: int = 0
    path: str | None = None
    values: list[tuple[str, Any]] = []
    stops: dict[str, Any] = {}  # the errors and pauses of its tries


def facts(path: str, transcript: Transcript) -> Facts:
    """Each fact, with the number of the row that shows it. The user's files stay as they were."""
    name = display_name(path)
    found: Facts = []
    for blind_spot in _BLIND_SPOTS:
        transcript.add_blind_spot(blind_spot)
    try:
        with ExitStack() as stack:
            reader = _Reader(_connect(path, stack), transcript, found)
            reader.read()
            if not os.path.exists(f"{os.path.realpath(path)}-wal"):
                reader.check_missing_log(name, has_index=os.path.exists(f"{path}-shm"))
            if reader.shows_a_model:  # so that a run with no effect is not "nothing to audit"
                place = Place(name, 1, None, "the checkpoints")
                transcript.add_line(place, None, Note(text="a model ran"))
    except BlobError as error:
        transcript.report(Problem(name, None, f"{error}; use `specaudit record` instead"))
    except (sqlite3.Error, OSError, ValueError, TypeError, AttributeError, LookupError) as error:
        message = f"cannot read it as the database of LangGraph's SqliteSaver: {error}"
        hint = f"; {_COPY_THE_LOG}" if isinstance(error, sqlite3.Error) else ""
        transcript.report(Problem(name, None, message + hint))
    return found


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
    def __init__(self, database: sqlite3.Connection, transcript: Transcript, found: Facts) -> None:
        self._database = database
        self._found = found
        self._transcript = transcript
        self._ids = map(str, count())
        self._saved: dict[tuple[str, str | None], _Saved] = {}
        self._newest: list[_Saved] = []  # of each thread
        self._answers = Answers(transcript)
        self._messages = self._answers.messages
        self._tools_called: set[tuple[str, str]] = set()
        self._threads_with_gaps: set[str] = set()  # some of their steps have no checkpoint
        self._last_read: _Saved | None = None  # `_answers` knows all the messages of this one
        self._decoded: tuple[_Saved | None, dict[str, Any]] = None, {}
        columns = {column[1] for column in database.execute("PRAGMA table_info(writes)")}
        self._task_path = "task_path" if "task_path" in columns else "NULL"

    @property
    def shows_a_model(self) -> bool:
        """Whether a model ran, and every result of a tool can be tied to its request."""
        return self._answers.has_model and not self._answers.has_unasked

    def read(self) -> None:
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
                self._saved[thread, parent].add_child(saved)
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
            self._newest.append(checkpoints[-1])
            self._graph(checkpoints)

    def check_missing_log(self, file: str, *, has_index: bool) -> None:
        """With no log beside it, the database may lack its newest rows."""
        signs = {
            "it has a -shm file, but no -wal file": has_index,
            "it holds no checkpoint": not self._saved,
            "a replay begins in it, and has no result": any(
                saved.source == "fork" and not self._tasks(saved) for saved in self._newest
            ),
        }
        if sign := next((sign for sign, holds in signs.items() if holds), None):
            self._transcript.report(Problem(file, None, f"{sign}; {_COPY_THE_LOG}"))
        else:
            self._transcript.add_blind_spot(f"the database has no -wal file: {_COPY_THE_LOG}")

    def _add(self, row: int, *shown: Fact) -> None:
        for fact in shown:
            self._found.append((row, fact))

    def _graph(
        self,
        checkpoints: list[_Saved],
        frame: str | None = None,
        at: Position | None = None,
        until: _Saved | None = None,
    ) -> None:
        """A thread's facts, or a subgraph's, whose parent's step ends at the checkpoint `until`."""
        run, last = "", None
        for saved in checkpoints:
            is_new_input = saved.source == "input" and frame is None
            if last is None or saved.parent != last.id or is_new_input:
                if last is not None:
                    self._add(saved.row, End(of=run, how=self._ending(last)))
                run = next(self._ids)
                begun = Run(id=run, frame=frame, thread=saved.thread, start=saved.parent)
                begun.saver, begun.addressed = "SqliteSaver", True
                begun.input = self._input(saved) if is_new_input else None
                self._add(saved.row, begun)
            state: dict[str, Any] = {}
            parent = self._saved.get((saved.thread, saved.parent))
            before = (parent and parent.position) or Position(Timeline(None), 0)
            saved.position = here = at or before.next()
            if saved.source == "loop":
                if parent is not None:
                    self._catch_up(parent, here)
                self._steps_between(parent, saved, run, here, state)
                self._last_read = saved
            elif saved.source == "input" and parent is not None and parent is self._last_read:
                self._last_read = saved
            elif saved.source == "update":  # answers that `update_state` added are no calls
                updates = self._tasks(parent, from_update=True).values() if parent else ()
                self._answers.add(saved.thread, [v for w in updates for _, v in w.values], here)
            self._add(saved.row, Checkpoint(run=run, id=saved.id, source=saved.source, state=state))
            if saved.successor is None:
                tasks, unfinished = self._tasks(saved), at or Position(Timeline(here), 0)
                if tasks:
                    self._catch_up(saved, unfinished)
                if until is not None:
                    self._add_resumed_answers(saved, tasks, until)
                self._step(saved, tasks, run, None, unfinished, {})
            last = saved
        if last is not None:
            self._add(last.row, End(of=run, how="returned" if frame else self._ending(last)))

    def _ending(self, last: _Saved) -> How:
        """How the run ended whose last checkpoint this is."""
        tasks = self._tasks(last).values()
        if any("__error__" in writes.stops and not writes.values for writes in tasks):
            return "raised"
        is_waiting = tasks or any(
            name.startswith(_TRIGGER) or (name == "__pregel_tasks" and value)
            for name, value in self._channels(last).items()
        )
        return "interrupted" if is_waiting or last.source != "loop" else "returned"

    def _input(self, saved: _Saved) -> str:
        """A name that equal inputs share, though their messages get new ids."""
        given = unpacked(self._channels(saved).get("__start__"))
        if isinstance(given, dict):
            given = {
                name: [message["content"] for message in self._messages.in_value(value)] or value
                for name, value in given.items()
            }
        return digest(comparable(given))

    def _steps_between(
        self, start: _Saved | None, end: _Saved, run: str, at: Position, state: dict[str, Any]
    ) -> None:
        """All that ran between two checkpoints. `state` gathers what it wrote."""
        tasks = self._tasks(start) if start and start.successor is end else {}
        # Under `durability="exit"`, a DeltaChannel saves later steps' writes with paths like this.
        later = [tasks.pop(id) for id in list(tasks) if (tasks[id].path or "").startswith("~~")]
        is_one_step = start is not None and end.step == start.step + 1
        is_whole = is_one_step and tasks and all(writes.values for writes in tasks.values())
        if start and start.successor is end:
            if not is_whole:
                self._add_resumed_answers(start, tasks, end)
            self._step(start, tasks, run, end, at, state)
        if is_whole:
            return
        if not is_one_step:
            self._transcript.add_blind_spot(_UNSAVED)
            self._threads_with_gaps.add(end.thread)
            if tasks:
                between = Checkpoint(run=run, id=f"before {end.id}", source="loop", state=state)
                self._add(end.row, between)
        # Of the other steps, only the new messages show what ran.
        frame = next(self._ids)
        self._add(end.row, Try(id=frame, run=run, task=end.id, node=_UNNAMED))
        for writes in [*later, _Writes(end.row, None, list(self._channels(end).items()))]:
            answers = self._answers_in(end.thread, writes, at)
            if not _HOOK.search((writes.path or "").rpartition(" ")[2]):
                self._calls(start or end, writes, answers, frame)
        self._add(end.row, End(of=frame))

    def _add_resumed_answers(self, start: _Saved, tasks: dict[str, _Writes], end: _Saved) -> None:
        """Give a stopped task the answers of its resume, which `durability="exit"` saves apart."""
        stopped = {id: writes for id, writes in tasks.items() if writes.stops and not writes.values}
        finished = {writes.path: writes for writes in tasks.values() if writes.values}
        for id, writes in list(stopped.items()):
            if writes.path and writes.path in finished:  # a DeltaChannel saves them as a new task
                finished[writes.path].stops = writes.stops
                del tasks[id], stopped[id]
        if len(stopped) != 1:
            return
        ((id, writes),) = stopped.items()
        if not _TOOL_NODE.fullmatch(self._try(start, "", "", id, writes).node):
            return
        written = (value for other in tasks.values() for _, value in other.values)
        done = {m.get("tool_call_id") for value in written for m in self._messages.in_value(value)}
        lengths = {n: len(self._messages.in_value(v)) for n, v in self._channels(start).items()}
        for name, value in self._channels(end).items():
            added = self._messages.in_value(value)[lengths.get(name, 0) :]
            answers = takewhile(lambda message: message["type"] == "tool", added)
            if own := [answer for answer in answers if answer["tool_call_id"] not in done]:
                writes.values.append((name, own))

    def _step(
        self,
        start: _Saved,
        tasks: dict[str, _Writes],
        run: str,
        end: _Saved | None,
        at: Position,
        state: dict[str, Any],
    ) -> None:
        """The tasks whose writes are saved with a checkpoint."""
        subgraphs: defaultdict[str, list[list[_Saved]]] = defaultdict(list)
        for namespace, inner in start.subgraphs.items():
            task_id = namespace.rpartition(":")[2].partition("|")[0]
            subgraphs[task_id if ":" in namespace else ""].append(inner)
        for task_id in dict.fromkeys([*subgraphs, *tasks]):
            writes, frame = tasks.get(task_id) or _Writes(start.row), next(self._ids)
            begun = self._try(start, run, frame, task_id, writes)
            if task_id in subgraphs or "" in subgraphs:
                self._add(writes.row, begun)
                for inner in subgraphs.get(task_id, ()):
                    self._subgraph(inner, end, frame, at)
                answers = self._answers_in(start.thread, writes, at, has_subgraph=True)
            else:
                answers = self._answers_in(start.thread, writes, at)
                answers = [] if _HOOK.search(begun.node) else answers
                self._stopped_try(start, begun, writes, answers)
                self._add(writes.row, begun)
            self._calls(start, writes, answers, frame)
            stopped = end is None and not writes.values
            self._add(writes.row, End(of=frame, how="interrupted" if stopped else "returned"))
            for name, value in writes.values:
                if end is not None and name.startswith(_TRIGGER):
                    end.sent_to.setdefault(name.removeprefix(_TRIGGER), []).append(begun.node)
                elif self._transcript.policy.speculation and "message" not in name:
                    state[name] = comparable(unpacked(value))

    def _stopped_try(
        self, start: _Saved, begun: Try, writes: _Writes, answers: list[Answer]
    ) -> None:
        """A task that failed or paused, and then gave answers, had made the same calls before."""
        if answers and "__error__" in writes.stops:
            ending = End(of="", how="raised", errors=errors_in(str(writes.stops["__error__"])))
        elif len(answers) > 1 and "__interrupt__" in writes.stops:  # a lone call was the pause
            ending = End(of="", how="interrupted")
        else:
            return
        first = replace(begun, id=next(self._ids))
        self._add(writes.row, first)
        self._calls(start, writes, answers, first.id, ending)
        self._add(writes.row, replace(ending, of=first.id))

    def _subgraph(
        self, checkpoints: list[_Saved], until: _Saved | None, frame: str, at: Position
    ) -> None:
        """What a subgraph did before one of its parent's checkpoints, and has not been read yet."""
        fresh = [s for s in checkpoints if not s.position and (until is None or s.id < until.id)]
        self._graph(fresh, frame, at, until)
        if not fresh and (read := [saved for saved in checkpoints if saved.position]):
            # Replayed, it found itself finished and handed back its old result.
            run, last = next(self._ids), read[-1]
            begun = Run(id=run, frame=frame, thread=last.thread, start=last.id)
            self._add(last.row, begun, End(of=run))

    def _tasks(self, start: _Saved, *, from_update: bool = False) -> dict[str, _Writes]:
        """What each task wrote after a checkpoint, or else what `update_state` did."""
        tasks: defaultdict[str, _Writes] = defaultdict(_Writes)
        for row, task_id, path, channel, kind, blob in self._database.execute(
            f"SELECT rowid, task_id, {self._task_path}, channel, type, value FROM writes "
            "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ? ORDER BY rowid",
            (start.thread, start.namespace, start.id),
        ):
            # `update_state` stores its values as if a node had run and written them.
            is_from_update = start.was_updated and not (
                "__pregel_" in path if path is not None else start.successor
            )
            if is_from_update == from_update and task_id.strip("0-"):
                writes = tasks[task_id]
                writes.row, writes.path = row, path
                if channel in _STOPS:
                    writes.stops[channel] = decode(kind, blob)
                else:
                    writes.values.append((channel, decode(kind, blob)))
        return dict(sorted(tasks.items(), key=lambda task: task[1].path or ""))

    def _try(self, start: _Saved, run: str, frame: str, task_id: str, writes: _Writes) -> Try:
        """A task's try. Its path names its node, or the `Send` that does."""
        fact = Try(id=frame, run=run, task=task_id, node=_UNNAMED)
        kind, _, which = (writes.path or "").partition(", ")
        if kind.endswith("pull"):
            fact.node, fact.after = which, tuple(start.sent_to.get(which, ()))
        elif kind.endswith("push") and (index := which.partition(",")[0]).isdecimal():
            sends = self._channels(start).get("__pregel_tasks", [])
            match unpacked(sends[int(index) : int(index) + 1], depth=1):
                case [[str(node), given, *_]]:
                    fact.node = node
                    if not any(self._messages.in_value(value) for _, value in writes.values):
                        fact.index, fact.input = int(index), comparable(unpacked(given))
        elif writes.path is None and writes.values and self._transcript.policy.speculation:
            raise BlobError("this database does not name its tasks' nodes, as [speculation] needs")
        return fact

    def _catch_up(self, saved: _Saved, at: Position) -> None:
        """Learn a checkpoint's messages, unless the writes that made it were the last read."""
        if saved is not self._last_read:
            self._answers.add(saved.thread, list(self._channels(saved).values()), at)

    def _answers_in(
        self, thread: str, writes: _Writes, at: Position, *, has_subgraph: bool = False
    ) -> list[Answer]:
        """The tools' messages among these writes that no earlier step had written."""
        values = [value for name, value in writes.values if value and name != "__pregel_tasks"]
        lists = list(filter(None, map(self._messages.in_value, values)))
        if not lists:
            return []
        only_results = all(message["type"] == "tool" for each in lists for message in each)
        found = self._answers.add_lists(thread, lists, at, are_fresh=only_results)
        if only_results:
            return found
        # A subgraph hands back messages whose calls its own checkpoints show.
        return [] if has_subgraph else [each for each in found if shows_a_call(each.message)]

    def _calls(
        self,
        start: _Saved,
        writes: _Writes,
        answers: list[Answer],
        frame: str,
        stop: End | None = None,
    ) -> None:
        """Add a call for each of a task's answers. It ends as the answer says, or with `stop`."""
        for message, request, asked_in, among in answers:
            secrets: list[str] = []
            tool, args = request["name"], comparable(unpacked(request["args"]), secrets)
            call = ToolCall(id=next(self._ids), tool=tool, args=args, frame=frame)
            call.call_id, call.message = request["id"], asked_in
            called = start.thread, f"{tool} {as_text(args)}"
            if called in self._tools_called and self._transcript.tool(tool).matters:
                states = map(self._messages.in_value, self._channels(start).values())
                add_what_the_model_saw(call, [*chain.from_iterable(states), *among])
                # With no checkpoints for inputs, a new request would pass for a prompt to retry.
                call.prompted &= start.thread not in self._threads_with_gaps
            self._tools_called.add(called)
            ending = replace(stop, of=call.id) if stop else end_of(call.id, message, secrets)
            ending.in_state = not stop and any(n == "files" and value for n, value in writes.values)
            self._add(writes.row, call, ending)

    def _channels(self, saved: _Saved) -> dict[str, Any]:
        """A checkpoint's state. Only the latest is kept, since each holds all the messages."""
        if self._decoded[0] is not saved:
            query = "SELECT type, checkpoint FROM checkpoints WHERE rowid = ?"
            checkpoint = decode(*self._database.execute(query, (saved.row,)).fetchone())
            self._decoded = saved, checkpoint.get("channel_values", {})
        return self._decoded[1]
