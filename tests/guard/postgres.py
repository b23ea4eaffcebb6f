"""A real PostgreSQL server on loopback, from the binaries that are installed."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from glob import glob
from pathlib import Path

from tests.support import program

PASSWORD = "dummy-hunter2"


class Postgres:
    def __init__(self, *, fsync=False):
        initdb = program("initdb", *sorted(glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True))
        self._programs = Path(initdb).resolve().parent
        self._folder = Path(tempfile.mkdtemp(prefix="specaudit-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
        self._schemas = itertools.count(1)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-N", "-Uapp", "-Amd5", "--pwfile=password", "--locale=C", "-EUTF8")
        with (self._folder / "data" / "postgresql.conf").open("a") as settings:
            print(f"listen_addresses = '127.0.0.1'\nport = {self.port}", file=settings)
            print(f"unix_socket_directories = ''\nfsync = {fsync}", file=settings)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    @property
    def database(self):
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def new_journal(self):
        return f"{self.database}?schema=journal_{next(self._schemas)}"

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run(self, name, *arguments):
        command = [self._programs / name, *arguments, "--pgdata=data"]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )
