"""The record that the recorder writes: one raw fact a line, decided on only when it is read.

An actor is a process, thread or task, and every act names the one that did it. A run is one
invocation of a graph or subgraph. It makes checkpoints and tries of tasks. Tries, tool calls and
attempts are frames: whatever happens inside one names it as its `frame`.

A digest of a request's or a file's content is keyed: it shows that two values are equal, and no
more. Format 2 only adds to format 1, so one file may hold recordings of both.
"""

from typing import Any, Literal

from msgspec import Struct

RECORD_VERSION = 2
MOST_FIELDS = 40  # of a request or a reply; the outermost are kept
ABSENT = "absent"  # the version of a Store item or a file that is not there

How = Literal["returned", "raised", "interrupted", "cancelled"]
ActorKind = Literal["process", "thread", "task", "job", "test", "request"]
FileOperation = Literal["read", "probe", "list", "write", "edit", "append", "delete", "look"]


class Line(Struct, tag_field="fact", kw_only=True, omit_defaults=True, gc=False):
    """What every fact has."""

    ts: float | None = None


class Act(Line, kw_only=True):
    """Something that the program did, with who did it and where."""

    actor: str | None = None
    frame: str | None = None
    branch: str | None = None  # the id of the `BranchBlock` around it, or else of the `ForkBlock`
    at: str | None = None  # the program's own line, as `path:line`


class AnyCall(Act, kw_only=True):
    """An act that may be a repeat of an earlier one."""

    id: str
    stack: str | None = None  # a digest of the program's own lines on the stack
    handling: str | None = None  # the class of the exception that was being handled
    loop: str | None = None  # the same for the calls of one run of a hand-written retry loop


class Opened(Line, tag="opened", kw_only=True):
    """A recording began. A file may hold several, one after another or side by side."""

    version: int
    id: str
    langgraph: str | None = None  # its version, in format 1
    key: str | None = None  # digests compare only between recordings that agree on this
    child: str | None = None  # the `Child` that led to this process, if a recorded one started it
    inherited: bool = False  # a recorded process started this one, and may well kill it


class Closed(Line, tag="closed", kw_only=True):
    """A recording ended in good order."""

    of: str
    failed: bool = False  # the program raised, or exited with a status other than 0


class Gap(Line, tag="gap", kw_only=True):
    """The recorder missed something."""

    what: str


class Actor(Line, tag="actor", kw_only=True):
    """Who acts. It is written before its first act, or that of an actor that it started.

    A job is one submission to a pool. A test, and a request that the program serves, are actors
    too: each has nothing to do with the next.
    """

    id: str
    kind: ActorKind
    name: str  # by the order of starting, so the same in each run: `main/thread-2/task-1`
    parent: str | None = None
    started: float | None = None
    frame: str | None = None  # where its parent started it
    at: str | None = None


class Request(AnyCall, tag="request", kw_only=True):
    """One attempt at an HTTP request or a mail is about to be sent."""

    effect: str  # `METHOD HOST/PATH`, with `*` for each id; for a mail, `SMTP HOST`
    method: str
    host: str
    port: int | None = None
    proxy: str | None = None  # `HOST:PORT` of a proxy, or a socket's path, that it goes through
    client: str | None = None  # the package that the program called, such as `stripe`
    mocked: bool = False  # a mock in this process answers it
    protocol: Literal["aws", "jsonrpc", "graphql"] | None = None
    operation: str | None = None  # `SendMessage`, `tools/call refund`, `mutation addStar`
    key: str | None = None  # the idempotency key, as sent
    url: str | None = None  # a digest of the path and query, without the key
    path: str | None = None  # a digest of the path alone
    path_ids: tuple[str, ...] = ()  # digests of the segments that are `*` in `effect`
    last: str | None = None  # a digest of the path's last segment, id or not
    before_last: str | None = None  # the same for the one before, if it is not `*`
    body: str | None = None  # a digest, without the key and a JSON-RPC id
    masked: str | None = None  # a digest of the URL and body without their UUIDs and times
    # Digests of the query's and the body's values by dotted name. One starts with `~` if its
    # value is prose, and with `@` if it is a UUID or a time.
    fields: dict[str, str] = {}
    streamed: bool = False  # the body is a stream, which is never read
    size: int | None = None  # of a streamed body, if it was declared
    call: str | None = None  # the same for the attempts that a library made until one succeeded
    retry_of: str | None = None  # the same for the attempts that an SDK's header links
    retry_count: int = 0  # as an SDK's header says
    timeout: float | None = None  # how long the client waits for the reply
    fault: str | None = None  # what `provoke` did to it


class Reply(Line, tag="reply", kw_only=True):
    """A request's status came back, or the request failed. A killed process leaves none."""

    of: str
    status: int | None = None
    errors: tuple[str, ...] = ()
    unsent: bool = False  # it is certain that nothing reached the service
    cancelled: bool = False
    hidden: bool = False  # `provoke` kept this reply from the program


class Receipt(Line, tag="receipt", kw_only=True):
    """What a reply said, once the program has read it. Replies to GET are not looked at."""

    of: str
    receipt: str | None = None  # the likeliest id of what was made, which the request lacked
    ids: dict[str, str] = {}  # digests of all such ids by dotted name, `Location` among them
    refused: bool = False  # a success by its status, but `"ok": false` or a JSON-RPC error
    replayed: bool = False  # the service says that it had done this before
    broken: bool = False  # the body broke off, so the program got an error after all
    answer: str | None = None  # for `provoke`: a digest of what it says beyond acknowledging
    read_only: tuple[str, ...] = ()  # the tools that an MCP server lists with `readOnlyHint`


class Child(Act, tag="child", kw_only=True):
    """A program is about to be started. If it records, its `Opened` names this."""

    id: str
    program: str
    python: bool = False
    traced: bool = False  # strace follows its use of files


class Connection(Act, tag="connection", kw_only=True):
    """A connection is about to be opened whose traffic no tap can read."""

    host: str  # or the path of a socket
    port: int | None = None
    client: str | None = None


class Listener(Act, tag="listener", kw_only=True):
    """The program began to accept connections."""

    host: str  # or the path of a socket
    port: int | None = None


class ForkBlock(Act, tag="fork", kw_only=True):
    """The block of a `specaudit.fork` began. An `End` closes it."""

    id: str
    name: str


class BranchBlock(Act, tag="branch", kw_only=True):
    """The block of a `unit.branch` began. An `End` closes it."""

    id: str
    fork: str
    name: str


class Keep(Act, tag="keep", kw_only=True):
    """The program named a fork's winners."""

    fork: str
    names: list[str]


class FileAccess(Act, tag="file", kw_only=True):
    """A file or folder is about to be used."""

    op: FileOperation
    path: str
    version: str | None = None  # a digest of the file as it was found, or `ABSENT`
    size: int | None = None  # of a file that is about to be appended to
    by: str | None = None  # the program, if it was a child that is not Python


class Run(Act, tag="run", kw_only=True):
    """A graph was invoked, and loaded the checkpoint `start` or began afresh."""

    id: str
    thread: str | None = None
    start: str | None = None
    saver: str | None = None  # the checkpointer's class
    addressed: bool = False  # the caller named the checkpoint
    graph: str | None = None  # a digest of its nodes' names
    input: str | None = None  # a digest; a resume and a subgraph have none


class Checkpoint(Line, tag="checkpoint", kw_only=True):
    """A run reached a new state, whether or not a checkpointer saves it."""

    run: str
    id: str
    source: str  # input, loop, update or fork
    state: dict[str, Any] | None = None  # the small values that the step wrote


class Update(Line, tag="update", kw_only=True):
    """`update_state` made a checkpoint from `parent`, or else from the thread's newest."""

    thread: str
    id: str
    parent: str | None = None
    nested: bool = False  # it is a subgraph's
    state: dict[str, Any] | None = None


class Spawn(Line, tag="spawn", kw_only=True):
    """A frame called a `@task`. If it is `reused`, its saved result came back and nothing ran."""

    frame: str
    task: str
    reused: bool = False


class Try(Line, tag="try", kw_only=True):
    """A node or a `@task` began to run, from its run's latest checkpoint."""

    id: str
    run: str
    task: str
    node: str
    index: int | None = None  # its place among the `Send`s or `@task` calls
    input: Any = None  # small values of what it was sent
    at: str | None = None
    after: tuple[str, ...] = ()  # the nodes of the step before whose edges led here
    retries: bool = False  # it has a `RetryPolicy`


class ToolCall(AnyCall, tag="call", kw_only=True):
    """A tool is about to run. Its `at` is where the tool is defined."""

    tool: str
    args: dict[str, Any]
    call_id: str | None = None
    message: str | None = None  # the id of the model's message that asked for it
    # The ids of this tool's calls whose results the model could see. None if that is not known.
    seen: tuple[str, ...] | None = None
    prompted: bool = False  # a person, or another tool's error, spoke since the last of those
    rejected: bool = False  # the state already holds an error in answer to this call
    called_at: str | None = None  # the program's own line that called it
    adrift: bool = False  # a graph was running, and the call's thread belongs to none of its tasks


class RetryAttempt(Act, tag="attempt", kw_only=True):
    """A retry loop began to run its body."""

    id: str
    loop: str | None = None  # the same for the attempts of one retry
    by: str | None = None  # `tenacity`, `backoff` or `with_fallbacks`


class Raised(Line, tag="raised", kw_only=True):
    """The program's code raised after it had made calls, and the error was caught."""

    since: str  # the first of those calls; the others are the later ones of the same actor


class End(Line, tag="end", kw_only=True):
    """A frame, run, fork or branch ended."""

    of: str
    how: How = "returned"
    result: Any = None
    errors: tuple[str, ...] = ()
    unsent: bool = False
    in_state: bool = False  # the tool wrote to the graph's state, besides its message
    handoff: bool = False  # the tool passed control to the parent graph


class StoreAccess(Act, tag="store", kw_only=True):
    """Items of the Store are about to be written, or were read."""

    items: list[tuple[list[str], str, str]]  # namespace, key, and a digest of the value
    write: bool = False
    listed: list[str] | None = None  # a namespace under which these are all the items
    store: str | None = None  # tells in-memory stores apart


Fact = (
    Opened
    | Closed
    | Gap
    | Actor
    | Request
    | Reply
    | Receipt
    | Child
    | Connection
    | Listener
    | ForkBlock
    | BranchBlock
    | Keep
    | FileAccess
    | Run
    | Checkpoint
    | Update
    | Spawn
    | Try
    | ToolCall
    | RetryAttempt
    | Raised
    | End
    | StoreAccess
)
