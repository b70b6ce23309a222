"""Runs in an object store: SeaweedFS's real S3 server, on loopback."""

import json
import os
import random
import shutil
import socket
import subprocess
from contextlib import suppress

import fsspec
import pytest
from cachetools import LRUCache
from hypothesis import given, settings, strategies

import polymt as api
from polymt.core.config.load import Settings
from polymt.core.errors import PolymtError
from polymt.core.files import remove, write_bytes
from polymt.data import store
from polymt.data.shards import webdataset
from polymt.data.store import StoredFolder
from tests.support import assert_same_training, long_test, polymt, refusal, saved_as, slow, small_job, wait_for, weights

SECRET = "a-secret-that-is-never-stored"


class Seaweed:
    def __init__(self, folder):
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
        ports = [one.getsockname()[1] for one in sockets]
        names = [f"-{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
        self.command = [
            "weed",
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={folder}",
            "-volume.max=100",
        ]
        self.command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        self.command += ["-master.volumeSizeLimitMB=64", "-master.raftHashicorp", "-s3.port.iceberg=0"]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for one in sockets:
            one.close()

    def start(self):
        self.process = subprocess.Popen(self.command, stderr=subprocess.STDOUT)
        self.system = fsspec.filesystem("s3")

        def is_ready():
            assert self.process.poll() is None
            with suppress(Exception):
                self.system.makedirs("bucket", exist_ok=True)
                self.system.pipe_file("bucket/ready", b"yes")
                return self.system.cat_file("bucket/ready")

        wait_for(is_ready, pause=0.3)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed")
    server = Seaweed(tmp_path_factory.mktemp("weed"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "/." not in f"/{path.relative_to(folder)}")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@slow
def test_a_killed_run_goes_on_from_the_store_alone(seaweed, toy_recipe, start, tmp_path, monkeypatch):
    seaweed.system.put(f"{toy_recipe.parent}/", "bucket/text", recursive=True)
    recipe = Settings("recipe").read(toy_recipe)
    job = small_job("", "s3://bucket/runs/first", train={"checkpoint_every": 5}, stages={"main": {"steps": 60}})
    job["stages"] |= {
        "made": {"kind": "backtranslate", "lines": 30, "filter": False},
        "more": {"kind": "train", "steps": 5},
    }
    config = saved_as(tmp_path / "job.yaml", job | {"data": recipe | {"root": "s3://bucket/text"}})

    def saved_step():
        with suppress(FileNotFoundError):
            names = json.loads(seaweed.system.cat_file("bucket/runs/first/index.json"))["files"]
            return max(
                (int(name.split("/")[2][5:]) for name in names if name.startswith("main/checkpoints")), default=0
            )
        return 0

    process = start("run", config, env=os.environ | {"POLYMT_CACHE": str(tmp_path / "lost")})
    wait_for(lambda step=random.Random(1).randint(5, 15): saved_step() >= step)  # noqa: B008
    process.kill()
    process.wait()
    assert saved_step() < 60

    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path / "empty"))
    run = api.run(config)
    assert not list(run.glob("data/**/*.tar"))
    local = api.run(config, [f"run_dir={tmp_path / 'local'}", f"data.root={toy_recipe.parent}"])
    assert_same_training(run, local, 0)
    assert all(
        (weights("s3://bucket/runs/first")[name] == value).all() for name, value in list(weights(local).items())[:3]
    )
    assert "more/checkpoints/step-000000005" in polymt("status", "s3://bucket/runs/first").stdout

    polymt("export", "s3://bucket/runs/first", "s3://bucket/exported")
    assert "is not empty" in refusal("export", local, "s3://bucket/exported")
    assert "is not empty" in refusal("run", config, "run_dir=s3://bucket/text")
    seaweed.system.invalidate_cache()
    assert json.loads(seaweed.system.cat_file("bucket/exported/config.json"))["model_type"] == "mbart"
    assert len(seaweed.system.ls("bucket/runs/first/main/checkpoints")) <= 4
    stored = seaweed.system.cat(seaweed.system.find("bucket/runs/first"))
    assert not any(SECRET.encode() in content for content in stored.values())


@long_test
def test_a_save_of_over_a_thousand_files_that_the_server_breaks_off_changes_nothing(seaweed, tmp_path, monkeypatch):
    own, put = StoredFolder("s3://bucket/many", tmp_path / "own"), store._put
    own.fetch()
    write_bytes(own.folder / "record", b"before")
    own.save(own.snapshot())
    write_bytes(own.folder / "record", b"after")
    (own.folder / "parts").mkdir()
    for number in range(1100):
        (own.folder / f"parts/{number}").write_text(str(number))

    def put_and_stop(system, path, key):
        put(system, path, key)
        if path.name == "record":
            seaweed.stop()

    with monkeypatch.context() as patch, pytest.raises(PolymtError, match="Nothing is lost"):
        patch.setattr(store, "_put", put_and_stop)
        own.save(own.snapshot())
    seaweed.start()
    (other := StoredFolder(own.url, tmp_path / "other")).fetch()
    assert contents(other.folder) == {"record": b"before"}
    own.fetch()
    own.save(own.snapshot())
    with pytest.raises(PolymtError, match="changed by another"):
        other.save(other.snapshot())
    other.fetch()
    assert contents(other.folder) == contents(own.folder) and len(seaweed.system.find("bucket/many/parts")) == 1100


CHANGES = strategies.dictionaries(
    strategies.sampled_from(["a", "b/c", "b/d"]), strategies.sampled_from([None, b"1", b"22", b"333"])
)


@settings(max_examples=40)
@given(strategies.lists(strategies.tuples(CHANGES, strategies.integers(0, 8), strategies.booleans()), max_size=5))
def test_the_store_always_holds_a_whole_commit(tmp_path_factory, saves):
    """Each save may break off before or after any of its uploads."""
    folder, put = tmp_path_factory.mktemp("store"), store._put
    own, states = StoredFolder(f"file://{folder}/stored", folder / "own"), [{}]
    own.fetch()
    for changes, uploads, is_answer_lost in [*saves, ({}, 99, False)]:
        for name, content in changes.items():
            remove(own.folder / name) if content is None else write_bytes(own.folder / name, content)
        states.append(contents(own.folder))
        left = iter(range(uploads))

        def failing(*arguments, left=left, is_answer_lost=is_answer_lost):
            if (goes_on := next(left, None) is not None) or is_answer_lost:
                put(*arguments)
            if not goes_on:
                raise ConnectionError

        with pytest.MonkeyPatch.context() as patch, suppress(PolymtError):
            patch.setattr(store, "_put", failing)
            own.save(own.snapshot())
            states = states[-1:]
        (other := StoredFolder(own.url, folder / "other")).fetch()
        assert contents(other.folder) in states
    assert len(states) == 1


def test_blocks_from_a_store_are_kept_up_to_a_bound(toy_data, tmp_path, monkeypatch):
    corpus = toy_data.corpora[0]
    url, shard = f"file://{shutil.copytree(corpus.folder, tmp_path / 'stored')}", corpus.shards[0]
    records = webdataset.read_index(url, shard)[:2]
    sizes = list(map(webdataset._cache.getsizeof, webdataset.read_blocks(corpus.folder, shard, records)))
    monkeypatch.setattr(webdataset, "_cache", LRUCache(sum(sizes) - 1, webdataset._cache.getsizeof))
    _, last = webdataset.read_blocks(url, shard, records)
    remove(tmp_path / "stored")
    assert webdataset.read_blocks(url, shard, records[1:])[0].tokens.tolist() == last.tokens.tolist()
    with pytest.raises(PolymtError, match="is missing"):
        webdataset.read_blocks(url, shard, records[:1])
