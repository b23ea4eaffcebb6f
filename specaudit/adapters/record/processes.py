"""The recordings, processes, threads and tasks of a record, and what they did out of its sight."""

from collections import defaultdict
from collections.abc import Iterator

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import MAX_NESTING, Branch, Place, Transcript
from specaudit.adapters.record.model import Frame, Root
from specaudit.recorder.facts import Actor, Child, Closed, Connection, Gap, Listener, Opened
from specaudit.text import series

_UNRELATED = ("test", "request")
_THREAD_START = 0.05  # seconds: a quick thread can be done before the next has been started
_MOST_LISTED = 20
# These use nothing but files, which strace shows.
_FILE_TOOLS = {"sh", "bash", "cat", "cp", "mv", "rm", "sed", "echo", "ls", "mkdir", "touch", "tee"}
_FILE_TOOLS |= {"grep", "test"}


class Processes:
    """Gives each act its root, and states what no tap could see."""

    def __init__(self, transcript: Transcript) -> None:
        self.formats: set[int] = set()  # of the recordings; only format 2 shows requests
        self._transcript = transcript
        self._actors: dict[str | None, Actor] = {}
        self._roots: dict[str | None, Frame] = {}  # by actor
        self._program = self._new_root("the program")
        self._latest: str | None = None  # of the recordings that no recorded process started
        self._unfinished: set[str | None] = set()
        self._ended_well: set[str | None] = set()
        self._keys: set[str] = set()
        self._recorded_children: set[str | None] = set()
        self._listeners: set[int | str] = set()
        self._unseen: list[tuple[Child | Connection, Frame]] = []

    def opened(self, fact: Opened, place: Place) -> None:
        """A recording begins. It is unrelated to the one before, if that ended in good order."""
        self.formats.add(fact.version)
        if fact.version == 1:
            self._transcript.add_blind_spot(
                "what nodes do outside LangChain tools and the Store, unless marked node = true: "
                "a record of format 1 holds no requests"
            )
        self._keys.update(filter(None, [fact.key]))
        if len(self._keys) > 1:
            self._transcript.complain(
                place,
                "these recordings were made under different keys, so their calls cannot be "
                "compared; set SPECAUDIT_KEY to one value wherever you record",
            )
        self._recorded_children.add(fact.child)
        if fact.inherited:
            return
        if self._latest in self._ended_well:
            self._program = self._new_root("the program")
        elif self._latest is not None:
            root = self._program.root
            self._program = Frame(None, None, Memory(), Root(root.branch, root.world))
        self._latest = fact.id
        self._unfinished.add(fact.id)

    def closed(self, fact: Closed, _: Place) -> None:
        """A recording ends."""
        self._unfinished.discard(fact.of)
        if not fact.failed:
            self._ended_well.add(fact.of)

    def gap(self, fact: Gap, place: Place) -> None:
        """The recorder says that it missed something."""
        self._transcript.complain(place, f"the recorder missed {fact.what}")

    def actor(self, fact: Actor, _: Place) -> None:
        """A process, thread, task, test or served request is about to act."""
        self._actors[fact.id] = fact
        root = self.root_of(fact.parent)
        if fact.kind == "test":
            root = self._new_root(f"test {fact.name}")
        elif fact.kind == "request":
            root = self._new_root("a served request", root.root.world)
        self._roots[fact.id] = root

    def root_of(self, actor: str | None) -> Frame:
        """The frame for what this actor does outside any graph, tool or retry."""
        return self._roots.get(actor, self._program)

    def _new_root(self, name: str, world: str | None = None) -> Frame:
        branch = Branch.kept(self._transcript.unit(name))
        return Frame(None, None, Memory(), Root(branch, world or branch.name))

    def is_thread(self, actor: str | None) -> bool:
        """Whether this is a thread of its own, and not a task, a job or a served request."""
        return actor in self._actors and self._actors[actor].kind == "thread"

    def rival(self, earlier: str | None, ended: float, later: str | None) -> str | None:
        """Whether the later actor ran beside the earlier: `process`, `thread`, `task` or None.

        One that was started only after the earlier call had `ended` merely took its turn.
        """
        if earlier == later:
            return None
        before = {actor.id: actor for actor in self._lineage(earlier)}
        own = [actor for actor in self._lineage(later) if actor.id not in before]
        if any(actor.kind == "process" for actor in own):
            return "process"
        if not own:
            return None
        first = own[-1]
        has_sibling = first.kind == "thread" and first.parent != earlier
        started = (first.started or 0) - (_THREAD_START if has_sibling else 0)
        return None if started > ended else "task" if first.kind == "task" else "thread"

    def _lineage(self, id: str | None) -> Iterator[Actor]:
        for _ in range(MAX_NESTING):
            if (actor := self._actors.get(id)) is None or actor.kind in _UNRELATED:
                return
            yield actor
            id = actor.parent

    def listener(self, fact: Listener, _: Place) -> None:
        """The program accepts connections, so those that it makes there stay inside it."""
        self._listeners.add(fact.port or fact.host)

    def reached_out(self, fact: Child | Connection, frame: Frame) -> None:
        """The program starts another, or opens a connection that no tap reads."""
        self._unseen.append((fact, frame))

    def mark_out_of_sight(self) -> None:
        """Once all is read: mark the calls whose programs or connections are not in the record."""
        self._unseen = [one for one in self._unseen if not self._is_covered(one[0])]
        for _, frame in self._unseen:
            for call in frame.callers():
                call.is_out_of_sight = True

    def _is_covered(self, fact: Child | Connection) -> bool:
        if isinstance(fact, Connection):
            return (fact.port or fact.host) in self._listeners
        return fact.id in self._recorded_children or (fact.traced and fact.program in _FILE_TOOLS)

    def add_blind_spots(self) -> None:
        """Add one for each tool, node or line of code that acted out of sight."""
        programs: defaultdict[str, dict[str, None]] = defaultdict(dict)
        addresses: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for fact, frame in self._unseen:
            who = frame.tool_name or (frame.task.node if frame.task else fact.at or "the program")
            if isinstance(fact, Child):
                programs[who][fact.program + " (but for its files)" * fact.traced] = None
            else:
                address = f"port {fact.port} of {fact.host}" if fact.port else fact.host
                addresses[who][address] = None
        lines = []
        for who in {**programs, **addresses}:
            deeds = [f"started {series(programs[who])}"] if programs[who] else []
            if addresses[who]:
                deeds.append(f"opened a connection to {series(addresses[who])}")
            lines.append(f"{who} {', and '.join(deeds)}, which specaudit cannot see into")
        if len(lines) > _MOST_LISTED:
            more = len(lines) - _MOST_LISTED
            lines[_MOST_LISTED:] = [f"programs and connections at {more:,} more places"]
        if self._unfinished:
            lines.append("the end of a recording: its process was killed, or is still running")
        for line in lines:
            self._transcript.add_blind_spot(line)
