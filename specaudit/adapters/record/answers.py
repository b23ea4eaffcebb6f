"""The tool calls that a thread's saved messages show, each counted once on its timeline.

A checkpoint holds every earlier message again, and so may a node's write. A tool's answer stands
for a call only where it first enters the state. After time travel, that happens a second time.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from specaudit.adapters.common.transcript import Transcript
from specaudit.adapters.record.blobs import Message, Messages, unpacked
from specaudit.recorder.facts import End, ToolCall
from specaudit.recorder.failures import errors_in
from specaudit.redact import comparable

_NEVER_RAN = re.compile(r"Tool call \S+ with id .* (cancelled|could not be executed)")
_PEOPLE = ("human", "user", "system")
_UNASKED = "tool results whose request is not in the checkpoints"


@dataclass(eq=False, slots=True)
class Timeline:
    """An unbranched stretch of a thread's checkpoints."""

    forked_from: "Position | None"
    length: int = 0


class Position(NamedTuple):
    """Where a checkpoint is in its thread's tree of timelines."""

    timeline: Timeline
    number: int

    def next(self) -> "Position":
        """A child's position, on a timeline of its own unless it is the first child."""
        is_first = self.number == self.timeline.length
        timeline = self.timeline if is_first else Timeline(self)
        timeline.length += 1
        return Position(timeline, timeline.length)

    def stems_from(self, other: "Position") -> bool:
        """Whether the other is this position, or one of its ancestors."""
        here: Position | None = self
        while here is not None and here.timeline is not other.timeline:
            here = here.timeline.forked_from
        return here is not None and other.number <= here.number


class Answer(NamedTuple):
    """A tool's message, and the call that it answers."""

    message: Message
    request: dict[str, Any]
    asked_in: str | None  # the id of the model's message
    among: list[Message]  # the list that holds it


class Answers:
    """The requests and answers of every thread in a database."""

    def __init__(self, transcript: Transcript) -> None:
        self.messages = Messages()
        self.has_model = False
        self.has_unasked = False  # answers whose request was never saved
        self._transcript = transcript
        self._asked: dict[tuple[str, str], tuple[str | None, dict[str, Any]]] = {}
        # For each request, where each answer to it entered the state, and the answer's id.
        self._answered: defaultdict[object, list[tuple[Position, str | None]]] = defaultdict(list)

    def add(self, thread: str, values: list[Any], at: Position) -> None:
        """Note the answers in these values, which are no new calls."""
        self.add_lists(thread, list(map(self.messages.in_value, values)), at, are_fresh=False)

    def add_lists(
        self, thread: str, lists: list[list[Message]], at: Position, *, are_fresh: bool
    ) -> list[Answer]:
        """The answers that first enter the state here.

        `are_fresh` says that a tool node wrote the lists, so that each answer is new unless its id
        is known. In other lists, only an answer beyond the number already seen is new.
        """
        found = []
        for messages in lists:
            counts: defaultdict[object, int] = defaultdict(int)
            for message in messages:
                if message["type"] != "tool":
                    self._add_requests(thread, message)
                    continue
                if (asked := self._asked.get((thread, message["tool_call_id"]))) is None:
                    self._transcript.add_blind_spot(_UNASKED)
                    self.has_unasked = True
                    continue
                key = thread, asked[0], message["tool_call_id"]
                counts[key] += 1
                known = [id for where, id in self._answered[key] if at.stems_from(where)]
                is_fresh = are_fresh and message.get("id") not in {*known} - {None}
                if is_fresh or counts[key] > len(known):
                    self._answered[key].append((at, message.get("id")))
                    found.append(Answer(message, asked[1], asked[0], messages))
            are_fresh &= not counts  # the same answers in a second channel are copies
        return found

    def _add_requests(self, thread: str, message: Message) -> None:
        self.has_model |= message["type"] in ("ai", "assistant", "AIMessageChunk")
        for request in message["tool_calls"]:
            self._asked[thread, request["id"]] = message.get("id"), request


def add_what_the_model_saw(call: ToolCall, messages: list[Message]) -> None:
    """Set the results that came before a call's request, and whether a prompt followed them."""
    earlier = list(takewhile(lambda message: message.get("id") != call.message, messages))
    is_whole = any(message["type"] in _PEOPLE for message in earlier)  # a DeltaChannel's is not
    if len(earlier) == len(messages) or not is_whole:
        return
    own = {c["id"] for message in earlier for c in message["tool_calls"] if c["name"] == call.tool}
    call.seen = tuple(message["tool_call_id"] for message in earlier if message["type"] == "tool")
    call.prompted = any(
        message["type"] in _PEOPLE or message.get("status") == "error"
        for message in takewhile(lambda m: m.get("tool_call_id") not in own, reversed(earlier))
    )


def shows_a_call(answer: Message) -> bool:
    """Whether the tool ran. With no node's name, only its words tell a rejection from an error."""
    content = str(answer.get("content"))
    if answer.get("status") == "error":
        return content.startswith("Error") or bool(errors_in(content))
    return not _NEVER_RAN.match(content)


def end_of(call: str, answer: Message, secrets: list[str]) -> End:
    """How a call ended, as its answer shows."""
    content = answer.get("content")
    if answer.get("status") != "error":
        return End(of=call, result=comparable(unpacked(content), secrets))
    said = str(content)
    is_refused = said.startswith("Error invoking tool") or "not a valid tool" in said
    return End(of=call, how="raised", errors=errors_in(said), unsent=is_refused)
