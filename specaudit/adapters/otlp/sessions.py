"""Groups trees into sessions: a conversation, or a job and its retries. Also finds rewinds.

Trees with one session id are one session. A tree with none joins an earlier tree if the two share
a link, such as the id of a queue's message or of a call.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from specaudit.adapters.otlp import attributes, frameworks, messages
from specaudit.adapters.otlp.trees import Forest, Tree

_Link = tuple[str, str]  # a kind of evidence, and its value
_Exchange = tuple[tuple[str, ...], str]  # the user's prompts so far, and the model's last reply
_Turn = tuple[Tree, messages.History]

_RANDOM = re.compile(r"(?=[A-Za-z]{0,7}\d|[a-f]{8})[A-Za-z\d]{8}")
_RERUNS = {"message": "a redelivery of the job", "workflow": "fork_workflow"}


def is_random(call_id: str) -> bool:
    """Whether an id is too unlikely to recur by chance. Fake models reuse ids such as `c1`."""
    return bool(_RANDOM.search(call_id))


def assign(forest: Forest) -> None:
    """Set each tree's `session`, `rerun_by` and `was_rewound`."""
    trees = list(forest.trees.values())
    for tree in trees:
        named = tree.conversation
        tree.session = f"session {named}" if named else f"trace {tree.root.trace}"
    if len(trees) > 1:
        _join(trees, forest)
    if len(trees) > 2 and not forest.nodes:  # LangGraph's step numbers show its rewinds
        _find_rewinds(trees)


def _join(trees: list[Tree], forest: Forest) -> None:
    """Move each tree into the session of an earlier one that it has a link to."""
    sessions: dict[_Link, str] = {}
    forked_from = _find_forks(trees)
    for tree in trees:
        tree.has_failed = tree.has_failed or _got_no_reply(tree)
        if link := next(filter(sessions.__contains__, _links_back(tree, forest)), None):
            # A failure has one retry, which leaves a link of its own if it fails too.
            tree.session = sessions.pop(link) if link[0] == "failed" else sessions[link]
            tree.rerun_by = _RERUNS.get(link[0])
        elif tree in forked_from:
            tree.session = forked_from[tree].session
        sessions.update(dict.fromkeys(_links_on(tree), tree.session))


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
    models = tree.last_run.models
    if attributes.may_lack_attributes(models[-1]):
        return False
    records_replies = messages.requests(models[0]) is not None
    return records_replies and messages.requests(models[-1]) is None


def _links_back(tree: Tree, forest: Forest) -> Iterator[_Link]:
    """What may tie a tree to an earlier one, the most telling first."""
    root = tree.root
    if message := root.attributes.get("messaging.message.id"):
        yield "message", str(message)
    if not tree.is_anonymous:
        return
    yield "trace", root.trace
    if root.role == "workflow" and frameworks.DBOS_FORK_QUEUE in root.attributes.values():
        yield "workflow", root.name
    for call in tree.calls:
        # An id that this run's own model gave is no link: tests replay recorded replies.
        run, call_id = forest.runs[call], attributes.call_id(call)
        if call_id and (run.is_before_first_turn(call) or (is_random(call_id) and not run.models)):
            yield "call", call_id
    if tree.run and tree.run.history:
        ids = (request.id for request in reversed(tree.run.history.requests))
        yield from (("call", one) for one in ids if one and is_random(one))
    if tree.prompt:
        yield "failed", tree.prompt


def _links_on(tree: Tree) -> Iterator[_Link]:
    """What a later tree may be tied to this one by."""
    root, run = tree.root, tree.run
    if message := root.attributes.get("messaging.message.id"):
        yield "message", str(message)
    if root.role == "workflow":
        yield "workflow", root.name
    yield from (("call", one) for one in map(attributes.call_id, tree.calls) if one)
    if run and run.models:
        asked = messages.requests(run.models[-1]) or []
        asked += run.history.requests if tree.is_resume and run.history else []
        yield from (("call", request.id) for request in asked if request.id)
    if tree.is_anonymous:
        yield "trace", root.trace
        if (tree.has_failed or any(call.failure for call in tree.calls)) and tree.prompt:
            yield "failed", tree.prompt


def _find_rewinds(trees: list[Tree]) -> None:
    """Mark the turns that a later turn's messages leave out, though they hold earlier ones.

    Trimming a conversation drops its oldest turns, and is no rewind.
    """
    sessions: defaultdict[str, list[_Turn]] = defaultdict(list)
    seen = set()
    for tree in trees:
        if tree.run and (history := tree.run.history):
            turns = sessions[tree.session]
            if (tree.session, history.prompts[:-1]) in seen:
                for _ in range(_turns_dropped(turns, history)):
                    turns.pop()[0].was_rewound = True
            turns.append((tree, history))
            seen.add((tree.session, history.prompts))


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
