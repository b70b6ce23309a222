"""Helpers that tests share."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import psutil
import pytest
import torch

from polymt.cli import main
from polymt.core.config.load import config_from_values, to_yaml
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Config, overlay
from polymt.core.config.stages import Search
from polymt.data.prepare.folder import prepare
from polymt.data.shards.manifest import CorpusReader
from polymt.inference import compose
from polymt.inference.backend import numbered
from polymt.inference.options import TranslateOptions
from polymt.inference.search.searcher import Searcher
from polymt.models.io.find import find_model
from polymt.models.weights import parameter_sizes
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.logging.meter import TIMING_KEYS

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
POLYMT = [sys.executable, "-m", "polymt"]

# Odd sizes, so that ranks do not divide every tensor.
SMALL_MODEL = {"encoder_layers": 2, "decoder_layers": 2, "width": 30, "feed_forward": 37, "heads": 2, "max_length": 48}


LONG = os.environ.get("POLYMT_LONG_TESTS") == "1"
slow = pytest.mark.slow
long_test = pytest.mark.skipif(not LONG, reason="set POLYMT_LONG_TESTS=1")


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative


def _in_this_process(arguments, stdin, cwd=None):
    streams = [io.TextIOWrapper(io.BytesIO(content), "utf-8", write_through=True) for content in (stdin, b"", b"")]
    before, code = (sys.argv, sys.stdin, sys.stdout, sys.stderr), 0
    sys.argv, sys.stdin, sys.stdout, sys.stderr = ["polymt", *arguments], *streams
    try:
        with contextlib.chdir(cwd or "."):
            main()
    except SystemExit as end:
        code = end.code or 0
    finally:
        sys.argv, sys.stdin, sys.stdout, sys.stderr = before
    return subprocess.CompletedProcess(arguments, code, *(stream.buffer.getvalue() for stream in streams[1:]))


def polymt(*arguments, stdin=b"", check=True, own_process=False, **options):
    """The command line. Starting a process takes seconds, so it gets one only to start Ray, or for `options`."""
    arguments = list(map(str, arguments))
    if own_process or options.keys() - {"cwd"} or any("--workers" in argument for argument in arguments):
        done = subprocess.run([*POLYMT, *arguments], input=stdin, capture_output=True, check=False, **options)
    else:
        done = _in_this_process(arguments, stdin, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def refusal(*arguments, **options):
    """The one error line of a command that must fail."""
    done = polymt(*arguments, check=False, **options)
    (error,) = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    assert done.returncode == 1
    return error


def small_job(data, run_dir, **changes):
    """A config of one short train stage, called `main`."""
    job = {
        "run_dir": str(run_dir),
        "data": str(data),
        "model": SMALL_MODEL | {"dropout": 0},
        "train": {"batch_tokens": 300, "micro_batch_tokens": 100, "lr": 0.002, "clip_norm": 0.5, "log_every": 1},
        "cluster": {"threads": 1, "device": "cpu"},
        "stages": {"main": {"kind": "train", "tasks": {"translate": 0.7, "denoise": 0.3}, "steps": 8}},
    }
    return overlay(job, changes)


def checked(values):
    return config_from_values(values).check(Config)


def small_train_job(data, **stage):
    config = checked(small_job(data.folder, "unused", stages={"main": stage}))
    return train_job("main", config.stages["main"], StageStart(config, data, data.corpora))


def saved_as(path, values):
    path.write_text(to_yaml(values))
    return path


def metrics(run, key="loss"):
    """The rows that have `key`, without their timing."""
    path = run / "metrics.jsonl"
    rows = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [{k: v for k, v in row.items() if k not in TIMING_KEYS} for row in rows if key in row]


def weights(model):
    saved = find_model(model)
    return {name: saved.weights(name) for name in parameter_sizes(saved.config)}


def assert_same_training(run, reference, tolerance):
    for key in ("loss", "valid_loss"):
        rows, expected = metrics(run, key), metrics(reference, key)
        assert expected
        assert len(rows) == len(expected)
        for row, expected_row in zip(rows, expected, strict=True):
            assert row.pop("stage") == expected_row.pop("stage")
            assert row == pytest.approx(expected_row, rel=tolerance, abs=0)
    torch.testing.assert_close(weights(run), weights(reference), atol=tolerance, rtol=0)


def wait_for(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def descendants(pid, title=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            found += [process] * (title in " ".join(process.cmdline()))
        except psutil.NoSuchProcess:
            continue
    return found


def prepare_files(folder, files, **recipe):
    """Write `files` (name -> lines or bytes) into `folder`, and prepare a recipe over them."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else "".join(f"{x}\n" for x in content).encode()
        )
    recipe = {"root": str(folder), "tokenizer": {"vocab_size": 600}} | recipe
    return prepare(Recipe.model_validate(recipe), folder / "out")


def examples_of(corpus, tokenizer):
    """Every example, as a tuple of texts."""
    columns = CorpusReader(corpus, ()).read(0, corpus.examples)
    return sorted(zip(*([tokenizer.decode(ids) for ids in column.tolist()] for column in columns), strict=True))


def first_attempts(model, lines, source, to, **search):
    """The model's own output, before anything is mended, which is what other libraries give."""
    backend = compose.first_attempts(Searcher(find_model(model), "cpu"))
    found = backend.translate(numbered(lines), TranslateOptions(source, to, Search(**search)))
    return [translation.best for translation in found]


def card_example(folder):
    return (folder / "README.md").read_text().split("```python\n")[1].split("```")[0]


def from_the_hub(name, *files):
    """Long tests use real models, which must have been downloaded: tests reach no network."""
    try:
        return Path(huggingface_hub.try_to_load_from_cache(name, files[0] if files else "config.json")).parent
    except TypeError:
        pytest.skip(f"first run: hf download {name} {' '.join(files)}")
