"""Next-sentence prediction, back-translation MLM and SIMILE."""

import numpy as np
import pytest
import torch

import polymt as api
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.batch import NO_LABEL, BatchPartitioner
from polymt.data.loader.windows import local_feed
from polymt.data.objectives.tasks import FOLLOWS, Context, next_sentence
from polymt.data.text.pieces import EOS
from polymt.inference.search.searcher import piece_counts
from polymt.models.batch import pack
from polymt.models.io.find import find_model
from polymt.models.kernels.options import REFERENCE
from polymt.training.engines.plain import PlainEngine
from polymt.training.minimum_risk import simile
from polymt.training.pseudo_words import PseudoWords
from tests.support import metrics, prepare_files, refusal, saved_as, small_job, small_train_job

TOPICS = ["dog cat horse bird", "red green blue pink", "one two six ten", "run jump swim walk"]


def documents(count, seed):
    """Each has two sentences, on one topic."""
    rng = generator(seed)
    return [[" ".join(rng.choice(topic.split(), 4)) + "." for _ in range(2)] for topic in rng.choice(TOPICS, count)]


def test_the_next_sentence_is_told_above_chance_in_held_out_documents(tmp_path):
    lines = [line for document in documents(3000, 1) for line in (*document, "")]
    data = prepare_files(tmp_path, {"a.en": lines}, corpora=[{"files": {"en": "a.en"}, "documents": "blank_lines"}])
    changes = {
        "model": {"decoder_layers": 0, "width": 32},
        "train": {"lr": 0.004, "batch_tokens": 600, "micro_batch_tokens": 999},
    }
    run = api.run(
        small_job(
            data.folder, tmp_path / "run", stages={"main": {"tasks": {"next_sentence": 1}, "steps": 300}}, **changes
        )
    )

    tokenizer, model = data.tokenizer, find_model(run).load(torch.device("cpu"))
    texts = Ragged.of([[*first, EOS, *second] for first, second in map(tokenizer.encode, documents(400, 2))])
    batch = next_sentence.make_batch(texts, texts, Context(tokenizer, 46, None, True, "en", "en", generator(3)))
    follows = batch.masked_labels.tokens[batch.masked_labels.starts] == FOLLOWS
    assert 0.4 < follows.mean() < 0.6
    assert [row[1:-1] for row in batch.source.take(follows).tolist()] == texts.take(follows).tolist()
    inputs = model.to_device(pack(batch))
    is_label = inputs.labels.weights > 0
    losses = model(inputs).by_label[is_label] / inputs.labels.weights[is_label]
    assert (losses < np.log(2)).float().mean() > 0.7, "a quarter of the wrong halves share the topic"


def test_btmlm_fills_the_appended_masks_in_another_language(toy_data):
    job = small_train_job(toy_data, tasks={"btmlm": 1, "translate": 1}, languages=["de", "en"])
    batch = next(local_feed(job.plan, BatchPartitioner(), 0, 0)).micro_batches[0]
    filled = PseudoWords(job, PlainEngine(job, torch.device("cpu"), REFERENCE).train_module).extend(batch, (1,))
    pieces, checked = {}, 0
    for corpus in toy_data.corpora[2:4]:
        pieces[corpus.name] = piece_counts(corpus.name, toy_data.corpora, len(toy_data.tokenizer))
    for group, before, after, labels in zip(
        batch.groups, batch.source.tolist(), filled.source.tolist(), batch.masked_labels.tolist(), strict=True
    ):
        (task, language), end = job.plan.groups[group], before.index(EOS)
        assert after[:end] == before[:end] and (task == "btmlm" or after == before)
        if task == "btmlm":
            assert set(before[end + 1 : -1]) == {toy_data.tokenizer.mask} and set(labels[end:]) == {NO_LABEL}
            assert pieces["de" if language == "en" else "en"][after[end + 1 : -1]].all()
            checked += 1
    assert checked > 5


def test_btmlm_trains_beside_camlm_and_needs_whole_weights(toy_folder, tmp_path):
    job = small_job(
        toy_folder,
        tmp_path / "run",
        train={"lr": 0.01},
        stages={"main": {"tasks": {"btmlm": 1, "camlm": 1}, "steps": 30}},
    )
    losses = [row["loss/btmlm"] for row in metrics(api.run(job))]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.5
    assert "whole weights" in refusal(
        "check", saved_as(tmp_path / "job.yaml", job), "cluster.workers=2", "cluster.zero=3"
    )


def test_simile_is_similarity_times_a_penalty_for_length():
    table = torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    assert simile(table, [0, 1], [1, 0]) == pytest.approx(1)
    assert simile(table, [0], [2]) == pytest.approx(0.5**0.5)
    assert simile(table, [2], [0, 1]) == pytest.approx(np.exp(-1) ** 0.25)


def test_the_risk_falls_under_simile(trained_run, toy_folder, tmp_path):
    risk = {"metric": "simile", "samples": 4, "cross_entropy": 0}
    job = small_job(
        toy_folder,
        tmp_path,
        train={"lr": 0.001},
        stages={"main": {"tasks": {"translate": 1}, "steps": 20, "minimum_risk": risk}},
    )
    losses = [row["loss"] for row in metrics(api.run(job | {"model": {"init": str(trained_run), "dropout": 0}}))]
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:3])
