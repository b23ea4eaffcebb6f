"""Groups trees into sessions: a conversation, or a job and its retries. Also finds rewinds.

Trees with one session id are one session. A tree with none joins an earlier tree if the two share
a link, such as the id of a queue's message or of a call.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Branch
from specaudit.adapters.otlp import attributes, messages
from specaudit.adapters.otlp.frameworks import pattern
from specaudit.adapters.otlp.langgraph import Thread
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import Forest, Tree

_Link = tuple[str, str]  # a kind of evidence, and its value
_Exchange = tuple[tuple[str, ...], str]  # the user's prompts so far, and the model's last reply
_Turn = tuple[Tree, messages.History]

_RANDOM = re.compile(r"(?=[A-Za-z]{0,7}\d|[a-f]{8})[A-Za-z\d]{8}")
_RERUNS = {"message": "a redelivery of the job", "workflow": "fork_workflow"}


class Session(Struct, eq=False):
    """A conversation, or the traces of one job."""

    name: str
    branch: Branch

    # The walk keeps these up to date.
    thread: Thread
    failure: Span | None = None  # the span that failed last
    restarts: int = 0  # how often work that had made calls was begun again
    # By call id: the model's span that asked for the call, and the args that it gave.
    requests: dict[str | None, tuple[Span, Any]] = {}
    unanswered: dict[str, Span] = {}  # by effect: the latest call whose outcome is unknown


def is_random(call_id: str) -> bool:
    """Whether an id is too unlikely to recur by chance. Fake models reuse ids such as `c1`."""
    return bool(_RANDOM.search(call_id))


def assign(forest: Forest) -> None:
    """Set each tree's `session`, `rerun_by` and `was_rewound`."""
    by_name: defaultdict[str, list[Tree]] = defaultdict(list)
    for tree, name in _session_names(forest.trees).items():
        by_name[name].append(tree)
    for name, trees in by_name.items():
        session = Session(name, Branch.kept(forest.transcript.unit(name)), Thread({"": Memory()}))
        for tree in trees:
            tree.session = session
        if len(trees) > 2:
            _find_rewinds(trees)


def _session_names(trees: list[Tree]) -> dict[Tree, str]:
    """Each tree has a session of its own, unless it has a link to an earlier tree."""
    names: dict[Tree, str] = {}
    links: dict[_Link, str] = {}
    forked_from = _find_forks(trees)
    for tree in trees:
        tree.has_failed = tree.has_failed or _got_no_reply(tree)
        name = f"session {tree.conversation}" if tree.conversation else f"trace {tree.root.trace}"
        if links and (link := next(filter(links.__contains__, _links_back(tree)), None)):
            # A failure has one retry, which leaves a link of its own if it fails too.
            name = links.pop(link) if link[0] == "failed" else links[link]
            tree.rerun_by = _RERUNS.get(link[0])
        elif tree in forked_from:
            name = names.get(forked_from[tree], name)
        names[tree] = name
        if tree is not trees[-1]:
            links.update(dict.fromkeys(_links_on(tree), name))
    return names


def _find_forks(trees: list[Tree]) -> dict[Tree, Tree]:
    """The tree that each one went on from, where several with no id went on from the same reply."""
    starts: dict[Tree, _Exchange] = {}
    for tree in trees:
        if tree.is_anonymous and tree.run and (history := tree.run.history) and history.replies:
            starts[tree] = history.prompts[:-1], messages.text_of(history.replies[-1])
    times = Counter(starts.values())
    forks = {tree: start for tree, start in starts.items() if times[start] > 1 and all(start)}
    ends: defaultdict[_Exchange, list[Tree]] = defaultdict(list)
    for tree in trees if forks else ():
        if tree.run and tree.run.history and tree.last_run:
            reply = messages.reply_text(tree.last_run.models[-1])
            ends[tree.run.history.prompts, reply].append(tree)
    # If two conversations reached that reply, each may have gone on from its own.
    return {tree: ends[start][0] for tree, start in forks.items() if len(ends[start]) == 1}


def _got_no_reply(tree: Tree) -> bool:
    """Whether the last request to the model failed, which older OpenAI Agents marks on no span."""
    if tree.last_run is None:
        return False
    first, last = tree.last_run.models[0], tree.last_run.models[-1]
    is_missing = first.requests is not None and last.requests is None
    return is_missing and not attributes.may_lack_attributes(last)


def _links_back(tree: Tree) -> Iterator[_Link]:
    """What may tie a tree to an earlier one, the most telling first."""
    root = tree.root
    if root.message:
        yield "message", root.message
    if not tree.is_anonymous:
        return
    values = map(str, root.attributes.values())
    if root.role == "workflow" and any(map(pattern("fork_queue").match, values)):
        yield "workflow", root.name
    yield "trace", root.trace
    for call in tree.calls:
        # An id that this run's own model gave is no link: tests replay recorded replies.
        run, id = call.run, call.call_id
        if id and (run.is_before_first_turn(call) or (not run.models and is_random(id))):
            yield "call", id
    if tree.run and tree.run.history:
        ids = (request.id for request in reversed(tree.run.history.requests))
        yield from (("call", id) for id in ids if id and is_random(id))
    if tree.prompt:
        yield "failed", tree.prompt


def _links_on(tree: Tree) -> Iterator[_Link]:
    """What a later tree may be tied to this one by."""
    root, run = tree.root, tree.run
    if root.message:
        yield "message", root.message
    if root.role == "workflow":
        yield "workflow", root.name
    yield from (("call", call.call_id) for call in tree.calls if call.call_id)
    if run and run.models:
        resumed = run.history.requests if tree.is_resume and run.history else ()
        asked = (*(run.models[-1].requests or ()), *resumed)
        yield from (("call", request.id) for request in asked if request.id)
    if tree.is_anonymous:
        yield "trace", root.trace
        if tree.prompt and (tree.has_failed or any(call.failure for call in tree.calls)):
            yield "failed", tree.prompt


def _find_rewinds(trees: list[Tree]) -> None:
    """Mark the turns of a session that a later turn's messages leave out.

    Those messages must hold the turns before: trimming a conversation drops its oldest turns, and
    is no rewind. LangGraph needs none of this, since its step numbers show its rewinds.
    """
    turns: list[_Turn] = []
    seen = set()
    for tree in trees:
        if tree.run and not tree.has_tasks and (history := tree.run.history):
            if history.prompts[:-1] in seen:
                for _ in range(_turns_dropped(turns, history)):
                    turns.pop()[0].was_rewound = True
            turns.append((tree, history))
            seen.add(history.prompts)


def _turns_dropped(turns: list[_Turn], now: messages.History) -> int:
    """How many of the latest turns are missing from a new turn's messages, if it is a rewind."""
    kept = now.prompts[:-1]
    for dropped, (tree, then) in enumerate(reversed(turns)):
        if then.prompts == kept:
            return dropped
        is_resumed = then.prompts == now.prompts and len(then.replies) < len(now.replies)
        if is_resumed or tree.has_failed or then.prompts[: len(kept)] != kept:
            break
    return 0
