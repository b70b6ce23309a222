"""Every architecture and optimizer goes through the same job."""

import pytest

import polymt as api
from tests.support import assert_same_training, metrics, polymt, refusal, saved_as, slow, small_job

MODELS = {
    **{kind: {"architecture": "lstm", "attention": kind} for kind in ("none", "bahdanau", "luong")},
    "conv": {"architecture": "conv", "kernel_width": 3},
    "window": {"window": 3},
}
LAYOUTS = {
    "zero0": {"zero": 0},
    "zero1": {"zero": 1},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
    "pipeline": {"pipeline_stages": 2},
}
STEADY = {
    "warmup": 2,
    "decay": "none",
    "epsilon": 1e-6,
    "checkpoint_every": 2,
}  # so that a longer budget changes no step


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_back_translates_and_shows_its_attention(name, toy_folder, tmp_path):
    stages = {
        "made": {"kind": "backtranslate", "lines": 30, "filter": False, "search": {"sample": True}},
        "more": {"kind": "train", "steps": 2},
        "scores": {"kind": "evaluate", "lines": 4, "directions": ["en-de"]},
    }
    job = small_job(
        toy_folder, tmp_path / "run", model=MODELS[name], train={"lr": 0.02}, stages={"main": {"steps": 40}} | stages
    )
    run = api.run(job)
    assert metrics(run)[39]["loss"] < 0.8 * metrics(run)[0]["loss"]
    assert (run / "scores/report.html").read_text().count('<table class="attention">') == 2
    for options in ({"mbr": 3}, {"contrast": 0.1, "source": "en"}, {"int8": True, "shortlist": True}):
        assert all(api.Translator.load(run).translate(["in <b>3</b> days", "May"], "de", **options))
    assert "cannot be exported" in refusal("export", run, tmp_path / "out")
    assert "cannot be exported" in polymt("check", run / "config.yaml").stdout


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (MODELS["luong"], {}),
        (MODELS["conv"], {}),
        ({}, {"optimizer": "muon"}),
        ({}, {"augment": {"typos": 0.5, "upper_case": 0.3}}),
    ],
    ids=["lstm", "conv", "muon", "augment"],
)
def test_it_resumes_exactly(model, train, toy_folder, tmp_path):
    whole, halves = (
        small_job(toy_folder, tmp_path / name, model=model | {"dropout": 0.1}, train=STEADY | train) for name in "ab"
    )
    api.run(halves, ["stages.main.steps=4"])
    assert_same_training(api.run(halves), api.run(whole), 0)


def test_a_decoder_only_lstm_is_a_language_model(toy_folder, tmp_path):
    stages = {"main": {"tasks": {"lm": 1}}, "scores": {"kind": "evaluate"}}
    run = api.run(small_job(toy_folder, tmp_path, model=MODELS["luong"] | {"encoder_layers": 0}, stages=stages))
    assert (run / "scores/perplexity.json").exists()
    assert polymt("generate", run, "--lang", "en", stdin=b"March\n").stdout.startswith("March")


def test_a_key_of_another_architecture_is_refused(toy_folder, tmp_path):
    job = saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "run", model={"attention": "none"}))
    assert "`attention` is for `architecture: lstm`" in refusal("check", job)


@slow
@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (MODELS["bahdanau"], ["zero3", "pipeline"]),
        (MODELS["conv"], ["pipeline", "zero2"]),
        ({"window": 3}, ["zero1", "zero0"]),
    ],
    ids=["lstm", "conv", "window"],
)
def test_with_muon_every_layout_trains_like_one_process(model, layouts, toy_folder, ray_address, tmp_path):
    """Each layout takes two steps, from the checkpoint of the one before."""
    alone, spread = (
        small_job(toy_folder, tmp_path / name, model=model, train=STEADY | {"optimizer": "muon"}) for name in "ab"
    )
    for leg, layout in enumerate(layouts, 1):
        cluster = spread["cluster"] | LAYOUTS[layout] | {"workers": 2, "address": ray_address}
        api.run(spread | {"cluster": cluster}, [f"stages.main.steps={2 * leg}"])
    assert_same_training(api.run(spread), api.run(alone), 3e-4)
