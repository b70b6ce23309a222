"""LoRA, budgets in epochs, averaging and TensorBoard."""

import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import polymt as api
from polymt.convert.from_transformers import import_model
from polymt.models.io.find import find_model
from tests.support import assert_same_training, metrics, polymt, refusal, saved_as, small_job, weights


def with_lora(data, init, run, **stage):
    job = small_job(data, run, train={"lora": {"rank": 2}, "checkpoint_every": 4}, stages={"main": stage})
    return job | {"model": {"init": str(init), "dropout": 0.1}}


def size_of_tensors(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def test_only_adapters_are_trained_and_kept_and_an_export_has_them_merged(toy_folder, trained_run, tmp_path):
    job = with_lora(toy_folder, trained_run, tmp_path / "run")
    job["stages"]["out"] = {"kind": "export"}
    run = api.run(job)
    before, after = weights(trained_run), weights(run)
    changed = {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}
    assert "decoder_1.feed_out.weight" in changed and "embedding.weight" not in changed
    assert all(torch.linalg.matrix_rank(change, atol=1e-5) <= 2 * 3 for change in changed.values())
    assert size_of_tensors(find_model(run).folder) < size_of_tensors(run / "initial.model") / 4

    import_model(str(run / "out/hf"), tmp_path / "exported")
    torch.testing.assert_close(weights(tmp_path / "exported"), after)
    torch.testing.assert_close(weights(shutil.move(run, tmp_path / "moved")), after)


def test_it_resumes_exactly_and_a_later_stage_starts_from_it(toy_folder, trained_run, tmp_path):
    jobs = [with_lora(toy_folder, trained_run, tmp_path / name) for name in ("whole", "broken")]
    whole, broken = map(api.run, jobs)
    shutil.rmtree(find_model(broken).folder)
    assert_same_training(api.run(jobs[1]), whole, 0)

    jobs[1]["stages"]["more"] = {"kind": "train", "steps": 1, "lr": 1e-9, "lora": None}
    torch.testing.assert_close(weights(api.run(jobs[1])), weights(whole), atol=1e-6, rtol=0)


def test_lora_needs_a_trained_model(toy_folder, tmp_path):
    job = small_job(toy_folder, tmp_path / "run", train={"lora": {}})
    assert "set model.init" in refusal("run", saved_as(tmp_path / "job.yaml", job))


def test_an_epoch_is_one_pass_over_the_data_and_tensorboard_gets_the_metrics(toy_folder, toy_data, tmp_path):
    stage = {"epochs": 0.25, "tasks": {"translate": 1}, "directions": ["en-fr"]}
    run = api.run(small_job(toy_folder, tmp_path / "run", stages={"main": stage}, tensorboard=True))
    (corpus,) = [corpus for corpus in toy_data.corpora if corpus.languages == ["en", "fr"]]
    assert metrics(run)[-1]["tokens"] == pytest.approx(0.25 * sum(corpus.count(1)), abs=300)
    logged = EventAccumulator(str(run / "tensorboard/main")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in metrics(run)])


def test_average_gives_the_mean_and_refuses_another_shape(trained_run, toy_folder, tmp_path):
    models = [trained_run / "bitext", trained_run / "final"]
    polymt("average", *models, "--out", tmp_path / "mean")
    first, second = map(weights, models)
    torch.testing.assert_close(weights(tmp_path / "mean"), {name: (first[name] + second[name]) / 2 for name in first})
    other = api.run(small_job(toy_folder, tmp_path / "other", stages={"main": {"steps": 1}}))
    assert "differ in their shape" in refusal("average", trained_run, other, "--out", tmp_path / "no")
