"""The training methods that aim at directions without bitext."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import polymt as api
from polymt.core.config.load import read_config
from polymt.core.files import checkpoint_folders
from polymt.core.ragged import Ragged
from polymt.data.batch import NO_LABEL, Batch
from polymt.data.text.pieces import PAD
from polymt.models.batch import pack
from polymt.models.io.find import find_model
from polymt.training.minimum_risk import sample_weights
from tests.models.test_transformer import (
    as_transformers_names,
    gradients_of,
    random_batch,
    random_model,
    transformers_twin,
)
from tests.support import card_example, checked, first_attempts, metrics, small_job, weights
from tools.peer import padded


def test_the_consistency_loss_and_its_gradients_equal_the_plain_formula():
    model, plain, twinned = random_model(), random_batch([(4, 7)]), random_batch([(5, 9), (30, 12), (8, 20)])
    copy = Ragged.of([[4, *row[2:], 2] for row in twinned.decoder_input.tolist()])
    batch, twin = Batch.concatenate([plain, Batch(**vars(twinned) | {"copy": copy})]), transformers_twin(model)

    def predicted(source, of):
        ids, scored = padded(source, PAD), padded(of.labels, NO_LABEL) != NO_LABEL
        return twin(ids, ids != PAD, padded(of.decoder_input, PAD)).logits[scored].log_softmax(1)

    labels = torch.tensor(batch.labels.tokens[batch.labels.tokens != NO_LABEL]).long()
    expected = functional.nll_loss(predicted(batch.source, batch), labels, reduction="sum")
    translated, copied = predicted(twinned.source, twinned), predicted(copy, twinned)
    expected += 3 * (translated.exp() * (translated - copied)).sum()
    loss, each, _ = model(model.to_device(replace(pack(batch), consistency=3)))
    (loss + expected).backward()
    torch.testing.assert_close([loss, each.sum()], [expected, expected])
    gradients = as_transformers_names(gradients_of(model), model.config)
    torch.testing.assert_close(gradients, {n: p.grad for n, p in twin.model.named_parameters()}, atol=1e-3, rtol=1e-3)


def test_the_samples_weights_give_the_gradient_of_the_risk():
    losses, rewards, lengths = torch.tensor([3.0, 9.0, 4.0], requires_grad=True), [0.9, 0.2, 0.5], [4, 7, 3]
    scores = -losses / torch.tensor(lengths)
    risk = scores.softmax(0) @ (1 - torch.tensor(rewards))
    found, found_risk = sample_weights(scores.detach().numpy(), np.array(rewards), np.array(lengths))
    assert [*found, found_risk] == pytest.approx(
        [*torch.autograd.grad(risk, losses)[0].tolist(), risk.item()], rel=1e-4
    )


def test_minimum_risk_alone_lowers_the_risk(trained_run, toy_folder, tmp_path):
    stage = {"tasks": {"translate": 1}, "steps": 30, "minimum_risk": {"samples": 4, "cross_entropy": 0}}
    job = small_job(toy_folder, tmp_path, train={"micro_batch_tokens": 4000, "lr": 0.001}, stages={"main": stage})
    risks = [row["loss"] for row in metrics(api.run(job | {"model": {"init": str(trained_run), "dropout": 0}}))]
    assert 0 < np.mean(risks[-8:]) < 0.8 * np.mean(risks[:4]) < 1


@pytest.mark.parametrize("layout", [{"zero": 3}, {"pipeline_stages": 2}])
def test_minimum_risk_is_refused_where_weights_are_split(layout):
    stage = {"tasks": {"translate": 1}, "minimum_risk": {}}
    with pytest.raises(api.PolymtError, match="needs whole weights"):
        checked(small_job("data", "run", cluster={"workers": 2} | layout, stages={"main": stage}))


def test_validation_chrf_picks_the_best_checkpoint_and_stops_early(trained_run, toy_folder, tmp_path, capsys):
    ruinous = {"lr": 0.5, "warmup": 50, "checkpoint_every": 2, "valid_metric": "chrf", "patience": 2, "result": "best"}
    job = small_job(toy_folder, tmp_path, train=ruinous, stages={"main": {"steps": 100, "directions": ["en-de"]}})
    run = api.run(job | {"model": {"init": str(trained_run)}})
    rows = metrics(run, "valid_chrf")
    assert [row["step"] for row in rows] == [2, 4, 6]
    assert rows[0]["valid_chrf"] == rows[0]["valid_chrf/en-de"] > rows[-1]["valid_chrf"]
    assert "stopped early at step 6" in capsys.readouterr().err
    torch.testing.assert_close(weights(run), weights(checkpoint_folders(run / "main")[0]))


@pytest.mark.parametrize(
    ("tags", "source", "decoder_prefix"),
    [
        ({"target_tag": "encoder", "source_tag": True}, ["<2de>", "<2en>"], ["</s>"]),
        ({"target_tag": "decoder"}, [], ["</s>", "<2de>"]),
    ],
)
def test_tags_go_where_the_recipe_says_and_the_exports_follow(toy_recipe, tmp_path, tags, source, decoder_prefix):
    recipe = read_config(toy_recipe).values
    recipe |= {"root": str(toy_recipe.parent), "corpora": [recipe["corpora"][0] | {"lines": "1-500"}], "test": []}
    recipe |= {"valid": [], "tokenizer": {"vocab_size": 600} | tags}
    stages = {"main": {"steps": 30}, "out": {"kind": "export", "formats": ["hf", "ctranslate2"]}}
    run = api.run(small_job("", tmp_path, train={"lr": 0.01}, stages=stages) | {"data": recipe})
    tokenizer = find_model(run).tokenizer
    special, pieces = tokenizer.special_tokens("en", "de"), tokenizer.pieces()
    assert [[pieces[id_] for id_ in part] for part in (special.before_source, special.decoder_prefix)] == [
        source,
        decoder_prefix,
    ]
    expected = first_attempts(run, ["3 May 2020"], "en", "de", beam=1)
    for format_, greedy in (("hf", {"num_beams": 1}), ("ctranslate2", {"beam_size": 1})):
        with contextlib.chdir(run / "out" / format_):
            exec(card_example(run / "out" / format_), names := {})
        found = names["translate"]("3 May 2020", *["<2en>"] * tokenizer.needs_source, "<2de>", **greedy)
        assert found.strip().startswith(expected[0].strip())  # polymt alone cuts a loop short
