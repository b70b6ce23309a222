"""A sentence encoder as the judge of `mine`, `rate` and `filter`."""

import random

import numpy as np
import pytest
import tokenizers
import torch

import polymt as api
from polymt.data.shards.synthetic import load_corpora
from polymt.pipeline.stages import mine
from tests.support import examples_of, from_the_hub, long_test, polymt, prepare_files, refusal, slow, small_job

WORDS = {"red": "rot", "blue": "blau", "dog": "Hund", "cat": "Katze", "runs": "läuft", "sleeps": "schläft"}
PAIRS = [
    (f"{a} {b} {c}", f"{WORDS[a]} {WORDS[b]} {WORDS[c]}")
    for a in ("red", "blue")
    for b in ("dog", "cat")
    for c in ("runs", "sleeps")
]


@pytest.fixture
def encoder(tmp_path):
    """A real model of sentence-transformers', in which a word and its translation have one vector."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    vocab = {word: id_ for id_, word in enumerate([*WORDS, *WORDS.values()])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="red"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, torch.eye(6, 16).repeat(2, 1))]).save(
        str(tmp_path / "encoder")
    )
    return tmp_path / "encoder"


def mined(model, pairs, folder):
    (folder / "en").write_text("".join(f"{english}\n" for english, _ in pairs))
    (folder / "de").write_text("".join(f"{german}\n" for _, german in reversed(pairs)))
    return {
        tuple(row.split("\t")[1:]) for row in polymt("mine", model, "en=en", "de=de", cwd=folder).stdout.splitlines()
    }


@slow
def test_it_mines_rates_and_filters(encoder, tmp_path):
    assert mined(encoder, PAIRS, tmp_path) == set(PAIRS)
    assert polymt("rate", encoder, "en=en", "de=de", cwd=tmp_path).stdout.split() == ["-1.0000"] * len(PAIRS)
    assert "is a sentence encoder, and cannot translate" in refusal("translate", encoder, "--to", "de")

    english, german = zip(*PAIRS, (PAIRS[0][0], PAIRS[-1][1]), (PAIRS[1][0], PAIRS[3][1]), strict=True)
    data = prepare_files(
        tmp_path / "data", {"en": english, "de": german}, corpora=[{"files": {"en": "en", "de": "de"}}]
    )
    job = small_job(data.folder, tmp_path / "run") | {"stages": {"clean": {"kind": "filter", "teacher": str(encoder)}}}
    (kept,) = load_corpora(api.run(job) / "clean")
    assert {pair[::-1] for pair in examples_of(kept, data.tokenizer)} == set(PAIRS)


@long_test
def test_a_real_one(tmp_path):
    pairs = [
        ("The dog sleeps.", "Der Hund schläft."),
        ("Prices have risen.", "Die Preise sind gestiegen."),
        ("Good morning!", "Guten Morgen!"),
    ]
    assert mined(from_the_hub("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"), pairs, tmp_path) == set(
        pairs
    )


def test_words_tell_a_translation_from_a_line_that_the_encoder_rates_higher():
    rng = random.Random(0)
    rows = [rng.sample(range(100, 160), 8) for _ in range(400)]
    first, second = ([" ".join(f"{letter}{word}" for word in row) for row in rows] for letter in "ab")
    lines = np.arange(400)
    right = mine.Pairs(lines, lines, np.where(lines < 300, 1.6, 1.4))
    wrong = mine.Pairs(lines[300:], np.roll(lines[300:], 1), np.full(100, 1.5))
    near = mine.Pairs(*map(np.concatenate, zip(right, wrong, strict=True)))
    before, after = (mine.best_pairs(pairs, 1.15) for pairs in (near, mine.with_words_weighed(near, first, second)))
    assert (sum(before.first == before.second), sum(after.first == after.second)) == (300, 400)
