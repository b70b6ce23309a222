"""A toy world: each word is a tone, and a picture is one colour above another."""

import csv
from functools import partial
from itertools import product

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import polymt as api
from tests.support import small_job

WORDS = {
    "en": ["red", "green", "blue", "yellow", "black", "white"],
    "de": ["rot", "grün", "blau", "gelb", "schwarz", "weiß"],
}
QUICK_LEARNING = {
    "optimizer": "muon",
    "lr": 0.01,
    "batch_tokens": 160,
    "micro_batch_tokens": 4096,
    "spec_augment": False,
}


def tones(numbers, rate=16_000):
    times = np.arange(rate // 5) / rate
    return np.concatenate([0.3 * np.hanning(len(times)) * np.sin(2 * np.pi * 300 * (n + 1) * times) for n in numbers])


def picture(numbers):
    made = Image.new("RGB", (40, 10 * len(numbers)))
    for at, number in enumerate(numbers):
        made.paste(WORDS["en"][number], (0, 10 * at, 40, 10 * at + 10))
    return made


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def _world(folder):
    sequences = [numbers for count in (2, 3) for numbers in product(range(6), repeat=count)]
    rows = []
    for at in np.random.default_rng(0).permutation(len(sequences)):
        soundfile.write(folder / f"{at}.wav", tones(sequences[at]), 16_000)
        picture(sequences[at]).save(folder / f"{at}.png")
        rows.append([f"{at}.wav", f"{at}.png", *(" ".join(own[n] for n in sequences[at]) for own in WORDS.values())])
    for name, own in (("train", rows[40:]), ("valid", rows[:40])):
        write_table(folder / f"{name}.csv", [["clip", "photo", "en", "de"], *own])

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1, 1, 1, 1], layer_type="basic"
    )
    transformers.ResNetModel(config).save_pretrained(folder / "resnet")


@pytest.fixture(scope="session")
def world(once):
    return once("media-world", _world)


@pytest.fixture(scope="session")
def media_job(once, world):
    def entries(file):
        return [
            {"name": "heard", "file": file, "audio": {"en": "clip"}, "languages": ["en", "de"]},
            {"name": "seen", "file": file, "image": "photo", "languages": ["en", "de"]},
            {"name": "read", "file": file, "languages": ["en", "de"]},
        ]

    front_ends = {"speech": {"layers": 1}, "image": {"init": str(world / "resnet"), "size": 64}}

    def prepare(folder):
        recipe = {"root": str(world), "corpora": entries("train.csv"), "valid": entries("valid.csv")}
        job = small_job("", folder, model=front_ends)
        api.run(job | {"data": recipe | {"tokenizer": {"vocab_size": 450}}}, only="data")

    data = once("media-data", prepare) / "data"

    def job(run_dir, model=(), **changes):
        return small_job(data, run_dir, model=front_ends | dict(model), **changes)

    return job


@pytest.fixture(scope="session")
def media_run(once, media_job):
    """A model of text that then gains both front ends."""
    stages = {
        "main": {"steps": 20, "corpora": ["read"]},
        "media": {"kind": "train", "steps": 260, "tasks": {"translate": 4, "ctc": 1}},
        "scores": {"kind": "evaluate", "split": "valid", "search": {"beam": 1}},
    }
    job = partial(media_job, model={"width": 32}, train=QUICK_LEARNING, stages=stages)
    return once("media-run", lambda folder: api.run(job(folder)))
