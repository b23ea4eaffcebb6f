"""Follows the files of a child that is not Python, by running it under strace."""

import os
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from specaudit.recorder import disk
from specaudit.recorder.facts import Child, FileAccess, FileOperation
from specaudit.recorder.log import log

# -DDD makes strace a detached grandchild, so the command keeps its pid, signals and exit status.
_OPTIONS = "-DDD -f --seccomp-bpf -q -y -ttt --decode-pids=comm -e trace=%file,fchdir,/clone|fork"
_MOST_REMEMBERED = 1_000
_BULKY = (".git", ".venv", "venv", "node_modules")
_NEEDS_PRIVILEGE = re.compile(r"\b(sudo|su|doas|pkexec|strace|ltrace|gdb|lldb)\b(?![./-])")
_WORD = re.compile(r"""[^\s<>|&;=()'"`]+""")
_COMMENT = re.compile(r"(?m)^\s*#.*")
_RECIPES = {"make": "Makefile", "just": "justfile", "npm": "package.json"}
_MOST_SCRIPTS = 50
_LINE = re.compile(r"(\d+)<(.*?)> +([\d.]+) (?:<\.\.\. \w+ resumed>)?(.*)")
_CALL = re.compile(r"(\w+)\((.*)\) += (-1|\d+)")
_PATH = re.compile(r'(?:(AT_FDCWD|\d+)<((?:[^>\\]|\\.)*)>, )?"((?:[^"\\]|\\.)*)"')
_UNFINISHED = " <unfinished ...>"
_PROBES = re.compile(r"l?stat(64|x)?|(new)?fstatat(64)?|f?access(at2?)?")
_OPERATIONS: dict[str, tuple[FileOperation | None, ...]] = {  # for each path that a call takes
    "execve": ("read",),
    "creat": ("write",),
    "truncate": ("edit",),
    "unlink": ("delete",),
    "link": (None, "write"),
    "symlink": (None, "write"),
    "rename": ("delete", "write"),
}


class Tracer:
    """Runs commands under strace, and turns what it tells into facts."""

    def __init__(self) -> None:
        self.traces: list[_Trace] = []
        self._earlier: dict[str, tuple[int, str | None]] = {}  # a time of change, and a version

    def command(self, child: Child, argv: list[str], cwd: Any, env: Mapping[str, str]) -> list[str]:
        """The command line to run in place of `argv`."""
        cwd = disk.real(cwd or ".")
        if not _can_follow(argv, cwd, env):
            return argv
        words = _WORD.findall(" ".join(argv))
        self._remember([disk.real(os.path.join(cwd, word)) for word in [".", *words]])
        self.traces.append(trace := _Trace(child, cwd))
        child.traced = True
        return trace.command(argv, env)

    def read(self) -> Iterator[FileAccess]:
        """All that the commands have done since the last call, in order."""
        uses = [use for trace in self.traces for use in trace.read()]
        for trace in [trace for trace in self.traces if trace.is_finished]:
            self.traces.remove(trace)
            trace.close()
        search_path = os.get_exec_path()
        for use in sorted(uses, key=attrgetter("ts")):
            is_search = use.op == "probe" and os.path.dirname(use.path) in search_path
            if is_search or disk.is_system(use.path):
                continue
            path = disk.entry(use.path) if use.op == "delete" else disk.real(use.path)
            if use.op == "list":
                path = os.path.join(path, "*")
            for each in (disk.files_at(path) if use.op == "write" else ()) or [path]:
                version = self._earlier.pop(each, (0, None))[1] if use.op in disk.CHANGES else None
                yield replace(use, path=each, version=version)

    def _remember(self, paths: list[str]) -> None:
        """strace tells of a write too late to hash the old file, so hash those nearest at hand."""
        if len(self._earlier) > 10 * _MOST_REMEMBERED:
            self._earlier.clear()
        ours = {os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")}
        for path in islice(paths, _MOST_REMEMBERED):  # the list grows, breadth first
            if path in ours or path == os.sep or disk.is_system(path + os.sep):
                continue  # a file that this process has open may be locked
            with suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISDIR(status.st_mode):
                    names = [name for name in sorted(os.listdir(path)) if name not in _BULKY]
                    paths += [os.path.join(path, name) for name in names[:_MOST_REMEMBERED]]
                elif self._earlier.get(path, (0, None))[0] != status.st_ctime_ns:
                    self._earlier[path] = status.st_ctime_ns, disk.version(path)


def _can_follow(argv: list[str], cwd: str, env: Mapping[str, str]) -> bool:
    """Whether the command would run under strace just as it does without."""
    if os.environ.get("SPECAUDIT_STRACE") == "0":
        return False
    search_path = os.pathsep.join(os.get_exec_path(env))
    name = os.path.join(cwd, argv[0]) if os.sep in argv[0] else argv[0]
    program = shutil.which(name, path=search_path)
    # A missing program must raise in the caller, and a traced one cannot gain privileges.
    if program is None or os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID):
        return False
    texts = _command_and_scripts(" ".join(argv), cwd, search_path)
    return _strace() is not None and not any(map(_NEEDS_PRIVILEGE.search, texts))


def _command_and_scripts(command: str, cwd: str, search_path: str) -> Iterator[str]:
    """A command line, the scripts that it names, and those that they name in turn."""
    pending, seen = [(command, cwd)], set[str]()
    for text, folder in islice(pending, _MOST_SCRIPTS):  # the list grows
        yield text
        for word in set(_WORD.findall(text)):
            name = _RECIPES.get(word, word)
            # The last of these is for `"$HERE/lib.sh"`.
            paths = [os.path.join(cwd, name), os.path.join(folder, os.path.basename(name))]
            if text is command and (program := shutil.which(word, path=search_path)):
                paths.append(program)
            for path in set(paths) - seen:
                seen.add(path)
                if script := _script_at(path):
                    pending.append((script, os.path.dirname(path)))


def _script_at(path: str) -> str:
    """The text of a script of the user's, without its comments. Empty for any other file."""
    is_named_so = path.endswith((".sh", ".bash", *_RECIPES.values()))
    with suppress(OSError, ValueError):
        is_candidate = os.path.isfile(path) and (is_named_so or os.access(path, os.X_OK))
        if is_candidate and not disk.is_system(path):
            with open(path, "rb") as file:
                content = file.read(64 << 10)
            return "" if b"\0" in content else _COMMENT.sub("", os.fsdecode(content))
    return ""


@cache
def _strace() -> str | None:
    """Its path, if it works here: it may be old, or forbidden, or be tracing this process."""
    path = shutil.which("strace")
    if path is None:
        return None
    trial = [path, *_OPTIONS.split(), "/bin/sh", "-c", ":"]
    output = subprocess.run(trial, input=b"", capture_output=True, check=False).stderr
    return path if b"execve(" in output else None


class _Trace:
    """The output of one strace, which is read as it grows."""

    def __init__(self, child: Child, cwd: str) -> None:
        where = {name: getattr(child, name) for name in ("actor", "frame", "branch", "at")}
        self._use = FileAccess(op="look", path="", **where)  # what all of its facts have in common
        descriptor, self._path = tempfile.mkstemp(prefix="specaudit-", suffix=".strace")
        os.close(descriptor)
        self._offset = 0
        self._records = {file.real_path for file in log.files}
        self._recording: set[str] = set()  # programs that write to the record themselves
        self._cwd = cwd  # the latest seen, for a process that has not shown its own
        self._cwds: dict[str, str] = {}
        self._unfinished: dict[str, str] = {}
        self._started: set[str] = set()
        self._ended: set[str] = set()
        self._listed: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def is_finished(self) -> bool:
        """Whether the command and all that it started have ended."""
        return bool(self._started) and self._started <= self._ended

    def command(self, argv: list[str], env: Mapping[str, str]) -> list[str]:
        """The command line that runs `argv` under this trace."""
        strace = [str(_strace()), *_OPTIONS.split(), "-o", self._path, "--"]
        # A shell would drop a variable with an odd name, and cannot pass on a closed stream.
        has_streams = all(os.path.exists(f"/proc/self/fd/{each}") for each in (0, 2))
        if not (has_streams and all(name.isidentifier() for name in env)):
            return [*strace, *argv]
        # strace lives as long as any daemon that the command leaves, and keeps its stderr open,
        # so a caller that reads the pipe would hang. It does close its stdin: pass the pipe there.
        inner = ["/bin/sh", "-c", 'exec "$@" 2>&0 <&9 9<&-', "sh"]
        outer = f'exec {shlex.join(strace + inner)} "$@" 9<&0 <&2 2>/dev/null'
        return ["/bin/sh", "-c", outer, "sh", *argv]

    def read(self) -> Iterator[FileAccess]:
        """What has happened since the last call."""
        with open(self._path, "rb", buffering=0) as stream:
            stream.seek(self._offset)
            whole_lines = stream.readall().rpartition(b"\n")[0]
        self._offset += len(whole_lines)
        for pid, program, time, text in _LINE.findall(whole_lines.decode("latin-1")):
            text = self._unfinished.pop(pid, "") + text
            self._started.add(pid)
            if text.startswith("+++"):
                self._ended.add(pid)
            elif text.endswith(_UNFINISHED):
                self._unfinished[pid] = text.removesuffix(_UNFINISHED)
            elif call := _CALL.match(text):
                for op, path in self._uses(pid, *call.groups()):
                    if path in self._records:
                        self._recording.add(program)
                    if program not in self._recording and not self._is_survey(pid, op, path):
                        yield replace(self._use, ts=float(time), op=op, path=path, by=program)

    def close(self) -> None:
        """Delete the output."""
        os.unlink(self._path)

    def _uses(
        self, pid: str, name: str, arguments: str, result: str
    ) -> Iterator[tuple[FileOperation, str]]:
        paths = [self._resolve(pid, *found) for found in _PATH.findall(arguments)[:2]]
        failed = result == "-1"
        operations = _OPERATIONS.get(re.sub("(?<=link|name)at2?$", "", name), ())
        if name.startswith(("clone", "fork", "vfork")) and not failed:
            self._started.add(result)
            self._cwds.setdefault(result, self._cwds.get(pid, self._cwd))
        elif name.endswith("chdir") and not failed:
            folder = paths[0] if paths else _unescape(arguments.partition("<")[2][:-1])
            self._cwd = self._cwds[pid] = folder
        elif _PROBES.fullmatch(name):
            operations = ("probe",)
        elif name.startswith("open") and "O_DIRECTORY" in arguments:
            operations = () if "O_PATH" in arguments else ("list",)
        elif name.startswith("open"):
            flags = {getattr(os, flag, 0) for flag in re.findall(r"\bO_[A-Z]+", arguments)}
            operations = (disk.operation_of_open(sum(flags)),)
        elif name.startswith("rename"):
            operations, paths = ("read", *operations), [paths[0], *paths]
        for op, path in zip(operations, paths, strict=False):
            if op and path:
                yield "probe" if failed else op, path

    def _resolve(self, pid: str, descriptor: str, folder: str, name: str) -> str:
        if descriptor == "AT_FDCWD":
            self._cwd = self._cwds[pid] = _unescape(folder)
        base = _unescape(folder) or self._cwds.get(pid, self._cwd)
        return os.path.join(base, _unescape(name)) if name else ""

    def _is_survey(self, pid: str, op: FileOperation, path: str) -> bool:
        """Whether git only glances at this. It reads every ref of a folder that it lists."""
        inside = os.path.normpath(path).partition(".git/")[2]
        if inside and op == "list":
            self._listed[pid].add("refs/heads" if inside == "worktrees" else inside)
        if op == "read":
            return os.path.dirname(inside) in self._listed.get(pid, ())
        return bool(inside) and op in ("probe", "list")


def _unescape(text: str) -> str:
    """strace spells bytes as C does."""
    return os.fsdecode(text.encode("latin-1").decode("unicode_escape").encode("latin-1"))
