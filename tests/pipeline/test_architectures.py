"""Every architecture and optimizer goes through the same job."""

import numpy as np
import pytest

import polymt as api
from polymt.core.seeds import generator
from polymt.data.text.metrics import score
from tests.support import (
    assert_same_training,
    long_test,
    metrics,
    polymt,
    prepare_files,
    refusal,
    saved_as,
    slow,
    small_job,
)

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
        pytest.param(MODELS["conv"], ["pipeline", "zero2"], marks=long_test),
        pytest.param({"window": 3}, ["zero1", "zero0"], marks=long_test),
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


@slow
def test_without_attention_the_score_falls_faster_with_the_sources_length(tmp_path):
    rng, words = generator(1), np.array([f"{a}{b}" for a in "bdfgk" for b in "aeiou"])
    english = [" ".join(rng.choice(words, length)) for length in rng.integers(2, 13, 12_200)]
    files = {"a.en": english[200:], "a.de": [line.upper() for line in english[200:]]}
    data, shares_kept = prepare_files(tmp_path, files, corpora=[{"files": {"en": "a.en", "de": "a.de"}}]), {}
    for kind in ("none", "luong"):
        model = MODELS[kind] | {"encoder_layers": 1, "decoder_layers": 1, "width": 48}
        train = {"lr": 0.02, "batch_tokens": 600, "micro_batch_tokens": 999}
        stages = {"main": {"tasks": {"translate": 1}, "directions": ["en-de"], "steps": 400}}
        translator = api.Translator.load(
            api.run(small_job(data.folder, tmp_path / kind, model=model, train=train, stages=stages))
        )
        short, long = (
            [line for line in english[:200] if len(line.split()) in lengths] for lengths in (range(6), range(9, 13))
        )
        scores = [
            score(translator.translate(lines, "de"), [list(map(str.upper, lines))], "de").chrf
            for lines in (short, long)
        ]
        shares_kept[kind] = scores[1] / scores[0]
    assert shares_kept["none"] < shares_kept["luong"] - 0.1
