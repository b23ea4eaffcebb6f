"""Many files give the same report, in processes, on a Dask cluster or from an object store."""

import gzip
import json
import os
import shutil
import socket
import subprocess

import boto3
import pytest
from distributed import LocalCluster
from moto.server import ThreadedMotoServer

from tests.support import CASES, COMMAND, SAMPLES, run

pytestmark = pytest.mark.slow

# Kills the worker that opens `flaky.jsonl` the first time, and `poison.jsonl` every time.
KILLER = """
import multiprocessing, os, sys

def kill(event, args):
    if event == "open" and isinstance(args[0], str) and multiprocessing.parent_process():
        armed = os.path.normpath(args[0] + "/../../armed")
        if args[0].endswith("poison.jsonl"):
            os._exit(9)
        if args[0].endswith("flaky.jsonl") and os.path.exists(armed):
            os.remove(armed)
            os._exit(9)

sys.addaudithook(kill)
"""


@pytest.fixture
def archive(tmp_path):
    shutil.copytree(CASES, tmp_path / "runs")
    (tmp_path / "runs" / "torn.jsonl").write_text('{"type":"note"}\n{"ty')
    shutil.copy(CASES / "lost-update.jsonl", tmp_path / "runs" / "flaky.jsonl")
    return tmp_path


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    with LocalCluster(n_workers=2, threads_per_worker=1, preload=[KILLER], **options) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(params=["processes", "dask"])
def spread(request, archive):
    """Runs `check` on the archive with its work spread, over workers that can be killed."""
    options, environment = ["--jobs", "3"], os.environ | {"PYTHONPATH": str(archive)}
    if request.param == "dask":
        options = ["--scheduler", request.getfixturevalue("cluster")]
    (archive / "sitecustomize.py").write_text(KILLER)
    return lambda: run("check", "runs", "--format", "json", *options, cwd=archive, env=environment)


def alone(archive):
    return run("check", "runs", "--format", "json", "--jobs", "1", cwd=archive)


def test_a_worker_that_dies_loses_no_verdict(archive, spread):
    (archive / "armed").touch()
    result = spread()
    assert not (archive / "armed").exists()
    assert (result.returncode, result.stdout) == (2, alone(archive).stdout)


def test_a_file_that_kills_every_worker_is_an_error(archive, spread):
    expected = json.loads(alone(archive).stdout)
    shutil.copy(SAMPLES / "clean-run.jsonl", archive / "runs" / "poison.jsonl")
    report = json.loads(spread().stdout)
    assert report["findings"] == expected["findings"]
    assert [error["file"] for error in report["errors"]] == ["runs/poison.jsonl", "runs/torn.jsonl"]


def test_a_scheduler_with_no_workers_says_what_it_waits_for():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    with LocalCluster(n_workers=0, processes=False, protocol="tcp", **options) as cluster:
        check = ["check", SAMPLES / "clean-run.jsonl", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen([*COMMAND, *check], stderr=subprocess.PIPE, text=True) as process:
            said = process.stderr.readline()
            cluster.scale(1)
    assert (process.returncode, "no workers; waiting" in said) == (0, True)


def test_standard_input_is_read_here_whatever_the_jobs():
    journal = (CASES / "lost-update.jsonl").read_text()
    result = run("check", SAMPLES / "clean-run.jsonl", "-", "--jobs", "2", input=journal)
    assert result.returncode == 1
    assert "<stdin>:6" in result.stdout


@pytest.fixture
def store():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


def test_journals_in_an_object_store(store, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", store)
    s3 = boto3.client("s3", region_name="us-east-1")
    s3.create_bucket(Bucket="runs")
    faulty = gzip.compress((CASES / "lost-update.jsonl").read_bytes())
    s3.put_object(Bucket="runs", Key="march/a.jsonl.gz", Body=faulty)
    s3.put_object(Bucket="runs", Key="march/b.jsonl", Body=(CASES / "pure-ok.jsonl").read_bytes())

    result = run("check", "s3://runs/march", "s3://runs/gone.jsonl", "--format", "json", "-j", "2")
    report = json.loads(result.stdout)
    assert [(f["file"], f["line"]) for f in report["findings"]] == [
        ("s3://runs/march/a.jsonl.gz", 6)
    ]
    assert [error["file"] for error in report["errors"]] == ["s3://runs/gone.jsonl"]
    assert report["summary"]["files"] == 3


def test_a_store_that_cannot_be_reached_is_an_error_of_the_input(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "testing")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        result = run("check", "s3://runs/march/", SAMPLES / "clean-run.jsonl", "--format", "json")
    report = json.loads(result.stdout)
    [error] = report["errors"]
    assert (error["file"], report["summary"]["events"] > 0) == ("s3://runs/march/", True)
    assert "Could not connect" in error["message"]
