"""Programs that use files inside a fork, recorded and then audited."""

import asyncio
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import blockbuster
import pytest

import specaudit
from tests.support import program

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    write("config", "production")


@pytest.fixture
def strace():
    program("strace")


def write(name, text="x"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def read(name):
    return Path(name).read_text()


def append(name):
    with open(name, "a") as file:
        file.write("line\n")


def sh(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


def nothing():
    pass


@contextmanager
def finding(*expected):
    """The block must give just these findings, each as `rule resource`."""
    record = Path("../run.jsonl").resolve()
    with specaudit.record(record):
        yield
    audit = specaudit.audit(record)
    assert audit.errors == []
    assert {f"{each.rule} {each.resource}" for each in audit.findings} == set(expected)


def race(a, b, *, judge=nothing, cleanup=nothing, keep="B"):
    """Each step is a function, or a shell command."""
    a, b, judge, cleanup = (
        step if callable(step) else lambda step=step: sh(step) for step in (a, b, judge, cleanup)
    )
    with specaudit.fork("plan") as unit:
        with unit.branch("A"):
            a()
        with unit.branch("B"):
            b()
        judge()
        unit.keep(keep)
        cleanup()


def write_override():
    write("override", "staging")


def remove_override():
    os.remove("override")


LOOKS = {
    "read": lambda: read("override"),
    "os.open": lambda: os.close(os.open("override", os.O_RDONLY)),
    "exists": lambda: Path("override").exists(),
    "access": lambda: os.access("override", os.R_OK),
    "listdir": os.listdir,
    "glob": lambda: list(Path().glob("over*")),
    "walk": lambda: list(os.walk(".")),
    "copy": lambda: shutil.copy("override", "B.txt"),
    "absolute": lambda: read(f"{os.getcwd()}/../work/override"),
    "link": lambda: (os.symlink("override", "B.link"), read("B.link")),
}


@pytest.mark.parametrize("look", LOOKS)
def test_any_look_at_a_losers_file_is_an_aborted_read(look):
    with finding("aborted-read override"):
        race(write_override, LOOKS[look], cleanup=remove_override)


def replace_atomically():
    write("config.tmp", "staging")
    os.replace("config.tmp", "config")


def edit_in_place():
    with open("config", "r+") as file:
        file.write("S")


CHANGES = {
    "write": lambda: write("config", "staging"),
    "replace": replace_atomically,
    "edit": edit_in_place,
    "append": lambda: append("config"),
    "truncate": lambda: os.truncate("config", 2),
    "delete": lambda: os.remove("config"),
    "rename": lambda: os.rename("config", "config.A"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_by_a_loser_counts(change):
    with finding("aborted-read config"):
        race(
            CHANGES[change],
            lambda: os.path.exists("config") and read("config"),
            cleanup=lambda: write("config", "production"),
        )


def test_a_loser_that_is_not_cleaned_up_leaks():
    with finding("leaked-write config"):
        race(CHANGES["write"], nothing)


def test_a_leak_that_the_program_reads_after_the_fork_is_seen_though_its_folder_is_then_removed():
    with finding("aborted-read scratch/override"):
        race(lambda: write("scratch/override"), nothing)
        read("scratch/override")
        shutil.rmtree("scratch")


@pytest.mark.parametrize("when", ["in the loser", "in the fork", "after it", "unseen"])
def test_a_loser_that_is_cleaned_up_before_anyone_reads_passes(when):
    def restore(now):
        if now == when:
            write("config", "production")

    with finding():
        with specaudit.fork("plan") as unit:
            with unit.branch("B"):
                read("config")
            with unit.branch("A"):
                write("config", "staging")
                restore("in the loser")
            unit.keep("B")
            restore("in the fork")
        restore("after it")
        if when == "unseen":
            sh("printf production > config")


def test_candidates_that_take_turns_in_one_workspace_pass():
    with finding(), specaudit.fork("plan") as unit:
        for name in "ABC":
            with unit.branch(name):
                write("config", read("config") + name)
            read("config")
            write("config", "production")
        unit.keep("B")
        write("config", "productionB")


def test_restoring_a_snapshot_wipes_the_winners_work():
    write("ws/a"), write("ws/b")
    shutil.copytree("ws", "snapshot")
    with finding("lost-write ws/b", "lost-write ws/new"):
        race(
            lambda: write("ws/a", "by A"),
            lambda: (write("ws/b", "by B"), write("ws/new")),
            cleanup=lambda: (shutil.rmtree("ws"), shutil.copytree("snapshot", "ws")),
        )


def test_two_winners_that_overwrite_each_other_lose_an_update():
    with finding("lost-update notes"):
        race(lambda: write("notes", "a"), lambda: write("notes", "b"), keep=["A", "B"])


def in_a_folder_of_its_own():
    folder = tempfile.mkdtemp(dir=".")
    write(f"{folder}/draft", folder)
    read(f"{folder}/draft")


def cached():
    if not os.path.exists(".cache/answer"):
        write(".cache/answer")
    read(".cache/answer")


def starts_afresh():
    if os.path.exists("out"):
        shutil.rmtree("out")
    write("out/result", os.urandom(4).hex())
    read("out/result")


HARMLESS = {
    "log": lambda: (append("run.log"), read("run.log")),
    "append": lambda: append("events.jsonl"),
    "cache": cached,
    "lock": lambda: (write("job.lock", str(time.time())), read("job.lock")),
    "private folder": in_a_folder_of_its_own,
    "same bytes": lambda: (write("settings", "x"), read("settings")),
    "no change": lambda: write("config", read("config")),
    "starts afresh": starts_afresh,
    "another pattern": lambda: (list(Path().glob("*.json")), write(f"{time.time()}.txt")),
    "shared folder": lambda: (os.makedirs("out", exist_ok=True), os.path.isdir("out")),
}


@pytest.mark.parametrize("work", HARMLESS)
def test_what_branches_share_on_purpose_raises_no_alarm(work):
    with finding():
        race(HARMLESS[work], HARMLESS[work])


def test_existence_does_not_depend_on_a_losers_edit():
    with finding():
        race(CHANGES["write"], os.listdir, cleanup=lambda: write("config", "production"))


@pytest.mark.parametrize("cleanup", [nothing, lambda: shutil.rmtree("drafts")])
def test_a_judge_may_read_every_draft(cleanup):
    def read_all():
        return [path.read_text() for path in Path("drafts").iterdir()]

    with finding():
        race(
            lambda: write("drafts/first", "a"),
            lambda: write("drafts/second", "b"),
            judge=read_all,
            cleanup=lambda: (read_all(), cleanup()),
        )


def test_drafts_of_an_earlier_round_or_run_are_private_too():
    write("draft-A.md"), write("draft-B.md")
    with finding():
        for text in "12":
            race(*(lambda n=name, t=text: write(f"draft-{n}.md", t) for name in "AB"))


def test_the_parent_may_not_gather_a_losers_draft_with_the_winners():
    with finding("aborted-read out/A.json", "leaked-write out/A.json"):
        race(lambda: write("out/A.json"), lambda: write("out/B.json"))
        for path in Path("out").iterdir():
            path.read_text()


@pytest.mark.parametrize("folder", ["A", "wt-a", "copyA", "A/src"])
def test_a_folder_that_is_named_after_the_branch_is_its_own(folder):
    write(f"{folder}/main.py")
    with finding():
        race(lambda: write(f"{folder}/main.py", "edited"), nothing)


def test_the_parent_may_not_go_on_with_a_losers_content():
    with finding("aborted-read answer", "leaked-write answer"):
        race(lambda: write("answer", "a"), lambda: write("answer", "b"), keep="A")
        read("answer")


def test_an_inner_winner_loses_with_its_outer_branch():
    def inner():
        race(nothing, write_override)

    with finding("aborted-read override"):
        race(inner, LOOKS["read"], cleanup=remove_override)


def test_a_shared_database_is_a_blind_spot():
    def insert():
        with closing(sqlite3.connect("state")) as database:
            database.executescript("create table if not exists t (n); insert into t values (1)")

    with finding():
        race(insert, insert)
    [spot] = specaudit.audit("../run.jsonl").summary.blind_spots
    assert "the database state" in spot


@pytest.mark.parametrize("seed", range(40))
def test_aborted_reads_are_just_those_that_the_content_shows(seed):
    """Each write holds its branch's name, so the program itself knows whose work it read."""
    chance, names = random.Random(seed), ["one", "two"]
    winners, truth = chance.sample("ABC", chance.randint(1, 2)), set()
    with specaudit.record("../run.jsonl"), specaudit.fork("plan") as unit:
        for step in range(8):
            branch, name = chance.choice("ABC"), chance.choice(names)
            with unit.branch(branch):
                if chance.random() < 0.5:
                    write(name, f"{branch}{step}")
                elif branch in winners and (text := _content(name)) and text[0] not in winners:
                    truth.add(name)
        for branch in winners:
            with unit.branch(branch):
                pass
        unit.keep(winners)
        for name in names:
            if (text := _content(name)) and text[0] not in winners:
                os.remove(name)
    audit = specaudit.audit("../run.jsonl", select=["aborted-read", "leaked-write"])
    assert {(each.rule, each.resource) for each in audit.findings} == {
        ("aborted-read", name) for name in truth
    }


def _content(name):
    try:
        return read(name)
    except FileNotFoundError:
        return None


def test_the_record_holds_no_content_and_nothing_from_outside_a_fork():
    with finding():
        write("before"), read("before")
        race(nothing, lambda: write("inside", "a secret"))
        write("after"), read("after")
    text = read("../run.jsonl")
    assert {json.loads(line).get("path") for line in text.splitlines()} == {None, "inside"}
    assert "secret" not in text


def test_an_append_says_where_it_begins():
    with finding():
        race(lambda: append("rows"), lambda: append("rows"))
    lines = map(json.loads, read("../run.jsonl").splitlines())
    assert [line["size"] for line in lines if line.get("op") == "append"] == [0, 5]


def test_the_program_gets_its_own_errors_and_its_own_functions_back():
    stat = os.stat

    def misuse():
        for name, error in [("no/such", OSError), ("config/x", OSError), ("a\0", ValueError)]:
            for function in (open, os.stat, os.listdir, os.remove):
                with pytest.raises(error):
                    function(name)
        assert os.stat in os.supports_follow_symlinks
        assert os.access in os.supports_effective_ids

    with finding():
        race(misuse, lambda: write(os.fsdecode(b"caf\xe9")))
        assert os.stat is stat


@pytest.mark.usefixtures("strace")
class TestShell:
    @pytest.mark.parametrize(
        ("a", "b"),
        [
            ("echo staging > override", LOOKS["read"]),
            (write_override, "cat override"),
            ("cp config override", "test -e override"),
            ("mkdir d && cd d && echo x > t && mv t ../override", "ls"),
        ],
    )
    def test_commands_are_followed(self, a, b):
        with finding("aborted-read override"):
            race(a, b, cleanup="rm override")

    def test_os_system_and_odd_names(self):
        name = 'café "1" > 2'
        with finding(f"aborted-read {name}", f"leaked-write {name}"):
            race(lambda: os.system(f"echo x > '{name}'"), lambda: read(name))

    def test_a_script_that_puts_its_file_back_passes(self):
        write("try.sh", "cp config saved; sed -i s/p/s/ config; mv saved config")
        with finding():
            race("sh try.sh", "cat config")

    @pytest.mark.parametrize("command", ["sed -i s/p/s/ conf*", "rm conf*"])
    def test_a_change_to_a_file_that_the_command_does_not_name_leaks(self, command):
        with finding("leaked-write config"):
            race(command, nothing)

    def test_nothing_blocks_an_event_loop_that_forbids_it(self):
        async def main():
            with blockbuster.blockbuster_ctx(), specaudit.fork("plan") as unit:
                for name, command in ("A", "echo x > override"), ("B", "test -e override"):
                    with unit.branch(name):
                        await (await asyncio.create_subprocess_shell(command)).wait()
                unit.keep("B")

        with finding("aborted-read override", "leaked-write override"):
            asyncio.run(main())

    def test_a_command_runs_as_it_would_without(self):
        def run():
            command = ["sh", "-c", "echo $$; cat; echo err >&2; exit 3"]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            with subprocess.Popen(command, text=True, **pipes) as child:
                assert child.communicate("in") == (f"{child.pid}\nin", "err\n")
            assert (child.returncode, child.args) == (3, command)
            assert subprocess.run("kill $$", shell=True, check=False).returncode == -15
            with pytest.raises(FileNotFoundError):
                subprocess.run(["no-such-program"], check=False)
            environment = os.environ | {"odd.name": "kept"}
            assert subprocess.check_output(["printenv", "odd.name"], env=environment) == b"kept\n"

        with finding():
            race(run, nothing)
        assert '"traced":true' in read("../run.jsonl")

    def test_a_command_that_is_not_traced_is_a_blind_spot(self, monkeypatch):
        monkeypatch.setenv("SPECAUDIT_STRACE", "0")
        with finding():
            race("cp config override", nothing)
        [spot] = specaudit.audit("../run.jsonl").summary.blind_spots
        assert "started cp" in spot

    def test_the_programs_locks_are_kept(self):
        with closing(sqlite3.connect("state", isolation_level=None)) as database:
            database.execute("begin exclusive")
            with finding():
                race("true", nothing)
            assert f":{os.stat('state').st_ino} " in read("/proc/locks")

    def test_a_daemon_does_not_hold_up_its_caller(self):
        def start():
            os.kill(int(sh("sleep 600 >/dev/null 2>&1 & echo $!")), 9)

        with finding():
            race(start, nothing)

    def test_a_python_program_under_a_shell_is_not_recorded_twice(self):
        overwrite = f"""true; {sys.executable} -c 'open("override", "w").write("b")'"""
        with finding():
            race(write_override, overwrite)


@pytest.mark.slow
@pytest.mark.usefixtures("strace")
class TestWorktrees:
    @pytest.fixture(autouse=True)
    def repository(self, workspace, monkeypatch):
        for role in ("AUTHOR", "COMMITTER"):
            monkeypatch.setenv(f"GIT_{role}_NAME", "test")
            monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
        sh(f"{program('git')} init -q && git add . && git commit -qm Start")

    def test_a_shared_stash_is_caught(self):
        sh("git worktree add -q ../one && git worktree add -q ../two")
        with finding("aborted-read .git/refs/stash"):
            race("cd ../one; echo a > config; git stash", "cd ../two; git stash pop")

    @pytest.mark.parametrize("cleanup", ["git merge two", "git worktree remove ../one"])
    @pytest.mark.parametrize("made", ["before", "inside"])
    def test_independent_commits_pass(self, made, cleanup):
        def work(name):
            add = f"git worktree add -q ../{name}"
            if made == "before":
                add = sh(add) or "true"
            return f"{add}; cd ../{name}; echo {name} > config; git commit -qam x; git log --all"

        a, b = work("one"), work("two")
        with finding():
            race(a, b, judge="git diff one two", cleanup=cleanup)

    def test_each_may_use_the_stash_for_itself(self):
        sh("git worktree add -q ../one && git worktree add -q ../two")
        work = "cd ../{0}; echo {0} > config; git stash; git stash pop"
        with finding():
            race(work.format("one"), work.format("two"))

    def test_merging_a_losers_commit_is_caught(self):
        sh("git worktree add -q ../one && git worktree add -q ../two")
        with finding("aborted-read .git/refs/heads/one"):
            race(
                "cd ../one; echo a > config; git commit -qam x",
                "cd ../two; git merge one",
                cleanup="git worktree remove ../one; git branch -D one",
            )
