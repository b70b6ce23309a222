import shutil

import pytest
import torch

import polymt as api
from polymt.core.config.load import load_config
from polymt.data.text.lines import read_lines
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.results import saved_scores
from tests.support import LONG, ROOT, polymt, saved_as, slow, small_job, weights


def kernel_options(data, init, run_dir, **changes):
    return small_job(data, run_dir, **changes) | {"model": {"init": str(init), "dropout": 0}}


def russian(toy_recipe):
    return {
        "root": str(toy_recipe.parent),
        "corpora": [{"files": "en-ru.{lang}", "languages": ["en", "ru"]}],
        "test": [{"files": "test.{lang}", "languages": ["en", "ru"], "lines": "1-50"}],
    }


def test_a_new_language_is_learnt_and_old_rows_start_unchanged(trained_run, toy_recipe, tmp_path):
    scores = {"kind": "evaluate", "directions": ["en-ru"], "search": {"beam": 1}}
    job = {
        "run_dir": str(tmp_path / "run"),
        "data": russian(toy_recipe),
        "model": {"init": str(shutil.copytree(find_model(trained_run).folder, tmp_path / "base")), "dropout": 0},
        "train": {"batch_tokens": 512, "lr": 0.006},
        "stages": {"before": scores, "tune": {"kind": "train", "steps": 200}, "after": scores},
    }
    assert "The config is valid" in polymt("check", saved_as(tmp_path / "job.yaml", job)).stdout
    api.run(job, only="before")
    shutil.rmtree(tmp_path / "base")  # the run has its own copy
    old, start, tokenizer = weights(trained_run), weights(tmp_path / "run"), find_model(tmp_path / "run").tokenizer
    table, like = start["embedding.weight"], tokenizer.template.related["ru"]
    torch.testing.assert_close(start | {"embedding.weight": table[: len(old["embedding.weight"])]}, old, rtol=0, atol=0)
    assert torch.equal(table[tokenizer.tags["ru"]], table[tokenizer.tags[like]])

    run = api.run(job)
    (before,), (after,) = saved_scores(run / "before"), saved_scores(run / "after")
    assert (before["kind"], after["kind"]) == ("zero-shot", "supervised")
    assert after["chrf"] > before["chrf"] + 25
    with pytest.raises(api.PolymtError, match="this run began from"):
        api.run(job, [f"model.init={trained_run / 'bitext'}"])


def test_a_model_and_its_data_must_fit(trained_run, toy_folder, toy_recipe, tmp_path):
    job = kernel_options(toy_folder, trained_run, tmp_path / "run")
    with pytest.raises(api.PolymtError, match=r"sets the width to 8, but .* has 64"):
        api.run(job, ["model.width=8"])
    with pytest.raises(api.PolymtError, match="did you mean 'encoder'"):
        api.run(job, ["train.freeze=[encodr]"])
    recipe = saved_as(tmp_path / "recipe.yaml", russian(toy_recipe) | {"tokenizer": {"vocab_size": 600}})
    polymt("prepare", recipe, tmp_path / "own")
    with pytest.raises(api.PolymtError, match=r"prepare it with tokenizer\.adapt"):
        api.run(job, [f"data={tmp_path / 'own'}"])
    polymt("prepare", recipe, tmp_path / "adapted", f"tokenizer.adapt={trained_run}")
    assert "ru" in find_model(api.run(job, [f"data={tmp_path / 'adapted'}"])).tokenizer.languages


@slow
@pytest.mark.parametrize("zero", [2, 3] if LONG else [3])
def test_frozen_layers_stay_as_they_were_in_any_layout(zero, ray_address, trained_run, toy_folder, tmp_path):
    train = {"freeze": ["embeddings", "decoder_[0]"], "epsilon": 1e-6, "decay": "none", "warmup": 0}
    alone = api.run(kernel_options(toy_folder, trained_run, tmp_path / "alone", train=train))
    old, new = weights(trained_run), weights(alone)
    same = {name.partition(".")[0] for name in old if torch.equal(old[name], new[name])}
    assert same == {"embedding", "encoder_positions", "decoder_positions", "decoder_0"}

    job = kernel_options(toy_folder, trained_run, tmp_path / "run", train=train)
    api.run(job, ["stages.main.steps=4"])
    polymt(
        "run",
        saved_as(tmp_path / "job.yaml", job),
        "cluster.workers=2",
        f"cluster.zero={zero}",
        f"cluster.address={ray_address}",
    )
    torch.testing.assert_close(weights(tmp_path / "run"), new, atol=1e-4, rtol=0)


def test_a_task_is_learnt_under_its_own_tag(trained_run, toy_recipe, tmp_path, capsys):
    texts = list(read_lines(toy_recipe.parent / "mono.en"))[:1500]
    texts[-1] = "Germany and France. " * 40
    labels = ["yes" if any(map(str.isdigit, text)) else "no" for text in texts]
    for name, lines in (("in", texts), ("out", labels)):
        (tmp_path / name).write_text("\n".join(lines))
    files = {"en": "in", "en-x-digits": "out"}
    job = kernel_options(None, trained_run, tmp_path / "run") | {
        "data": {
            "root": str(tmp_path),
            "corpora": [{"files": files, "lines": "101-"}],
            "test": [{"files": files, "lines": "1-100"}],
        },
        "train": {"batch_tokens": 64, "lr": 0.003},
        "stages": {"tune": {"kind": "train", "steps": 80}, "scores": {"kind": "evaluate", "search": {"beam": 1}}},
    }
    (row,) = saved_scores(api.run(job) / "scores")
    assert (row["source"], row["target"], row["kind"]) == ("en", "en-x-digits", "supervised") and row["chrf"] > 95
    answers = api.Translator.load(tmp_path / "run").translate(["in 3 days. In 4 days.", texts[-1]], "EN-x-Digits")
    assert answers == ["yes", "no"]
    warnings = capsys.readouterr().err
    assert "cutting the source of 1 pairs" in warnings and "1 of 2 lines were too long for the model" in warnings


def test_the_nllb_config_is_checked_without_a_download(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path))
    config = ROOT / "configs/nllb_new_language.yaml"
    assert next(iter(load_config(config).stages.values())).kind == "evaluate"
    assert "polymt fetch" in polymt("check", config, cwd=tmp_path).stdout
    assert not list(tmp_path.iterdir())
