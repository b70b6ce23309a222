"""Speech, pictures and text in one job, through the real commands."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import polymt as api
from polymt.multimodal.pretrained import pretrained
from polymt.pipeline.evaluation.results import saved_scores
from tests.multimodal.conftest import QUICK_LEARNING, picture, tones
from tests.support import LONG, assert_same_training, metrics, polymt, refusal, saved_as, slow, small_job, weights

TASKS = {"translate": 3} | dict.fromkeys(["denoise", "w2v_bert", "tlm", "matching", "ctc"], 1)
LAYOUTS = {"two-stages": {"pipeline_stages": 2}}
LAYOUTS |= {"zero2": {"zero": 2}} if LONG else {}
LAYOUTS |= {"zero3": {"zero": 3}, "four-stages": {"workers": 4, "pipeline_stages": 4}} if LONG else {}


def mixed(media_job, folder, steps=6, cluster=(), **model):
    train = {"batch_tokens": 60, "checkpoint_every": 3, "epsilon": 1e-5, "warmup": 2, "decay": "inverse_sqrt"}
    return media_job(
        folder, model, train=train, cluster=dict(cluster), stages={"main": {"steps": steps, "tasks": TASKS}}
    )


@slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_like_one_process(layout, media_job, once, ray_address, tmp_path):
    alone = once("media-alone", lambda folder: api.run(mixed(media_job, folder)))
    assert {key.split("/")[0] for row in metrics(alone, "valid_loss") for key in row} >= {
        "valid_w2v_bert_loss",
        "valid_ctc_loss",
    }
    cluster = {"workers": 2, "address": ray_address} | LAYOUTS[layout]
    assert_same_training(api.run(mixed(media_job, tmp_path, cluster=cluster)), alone, 1e-4)


def test_it_resumes_exactly(media_job, tmp_path):
    for name, steps in (("whole", 6), ("resumed", 3), ("resumed", 6)):
        api.run(mixed(media_job, tmp_path / name, steps, dropout=0.1))
    assert_same_training(tmp_path / "resumed", tmp_path / "whole", 0)


def test_check_and_examples_show_the_media(media_job, tmp_path):
    config = saved_as(tmp_path / "job.yaml", mixed(media_job, tmp_path / "run"))
    assert "en.speech-de" in polymt("check", config).stdout
    assert " hidden]" in polymt("check", config, "--examples", 1).stdout


def test_a_frozen_resnet_stays_as_it_was_imported(media_job, world, tmp_path):
    found = weights(api.run(media_job(tmp_path, stages={"main": {"steps": 2, "freeze": ["pretrained"]}})))
    imported = pretrained("image", str(world / "resnet")).weights
    own = [name for name in found if name in imported]
    assert own and all(torch.equal(found[name], imported(name)) for name in own)


@slow
def test_a_text_model_learns_to_hear_and_see(media_run):
    assert not any(name.startswith(("speech", "image")) for name in weights(media_run / "main"))
    rows = {(row["source"], row["target"]): row for row in saved_scores(media_run / "scores")}
    for source in ("en.speech", "image"):
        assert all(rows[source, to]["chrf"] > rows[source, to]["shuffled_chrf"] + 15 for to in ("en", "de"))
    assert rows["en.speech", "en"]["wer"] < 30 < rows["en.speech", "en"]["shuffled_wer"]
    assert "wer" not in rows["en.speech", "de"]


@slow
def test_matching_learns_which_transcript_belongs(media_job, tmp_path):
    main = {"steps": 400, "directions": ["en.speech-en"], "tasks": {"ctc": 1, "matching": 3}}
    run = api.run(media_job(tmp_path, {"width": 32}, train=QUICK_LEARNING, stages={"main": main}))
    guessing = math.log(2)
    assert metrics(run, "valid_loss")[-1]["valid_matching_loss/en.speech-en"] < 0.85 * guessing


@slow
def test_translate_takes_recordings_and_pictures(media_run, world, tmp_path):
    import soundfile

    soundfile.write(clip := tmp_path / "clip.FLAC", tones([0, 2, 1], 44_100), 44_100)
    picture([2, 0]).save(photo := tmp_path / "photo.jpg")
    (text := tmp_path / "words.txt").write_text("red blue\n")
    lines = polymt("translate", media_run, clip, text, photo, "--to", "de").stdout.splitlines()
    assert lines[:2] == ["rot blau grün", "rot blau"] and len(lines) == 3
    assert api.Translator.load(media_run).translate_media([clip, photo] * 65, "de") == lines[::2] * 65
    polymt("translate", media_run, clip, photo, "--to", "de", "--out", tmp_path / "out", "--int8", "--pivot", "en")
    assert (tmp_path / "out/clip.FLAC.txt").read_text() == "rot blau grün\n"
    assert len(json.loads(polymt("translate", media_run, clip, "--to", "en", "--n-best", 2).stdout)["n_best"]) == 2

    assert "never trained on recordings" in refusal("translate", media_run / "main", clip, "--to", "de")
    clip.write_text("no sound")
    assert "clip.FLAC is no whole" in refusal("translate", media_run, clip, "--to", "de")


@slow
def test_a_bad_recording_stops_no_other(media_run, world, tmp_path):
    (bad := tmp_path / "bad.wav").write_text("no sound")
    good = [world / "0.wav", world / "1.wav"]
    first, second = polymt("translate", media_run, *good, "--to", "de").stdout.splitlines()
    done = polymt("translate", media_run, good[0], bad, good[1], "--to", "de", check=False)
    assert (done.returncode, done.stdout.splitlines()) == (1, [first, "", second]) and "bad.wav" in done.stderr


@slow
def test_a_shortlist_changes_no_transcript(media_run, world):
    command = ["translate", media_run, *(world / f"{n}.wav" for n in range(20)), "--to", "de"]
    assert polymt(*command, "--shortlist").stdout == polymt(*command).stdout


def test_a_model_with_a_modality_encoder_is_not_exported_without_it(media_job, tmp_path):
    run = api.run(media_job(tmp_path / "run", stages={"main": {"steps": 1, "tasks": {"translate": 1}}}))
    assert "an encoder for image and speech cannot be exported" in refusal("export", run, tmp_path / "hf")


def test_a_model_of_pixels_beats_a_unigram_model_and_completes_a_picture(world, tmp_path):
    recipe = {"root": str(world), "tokenizer": {"type": "palette", "vocab_size": 12, "picture_size": 6}}
    recipe |= {
        split: [{"file": f"{name}.csv", "image": "photo"}] for split, name in (("corpora", "train"), ("test", "valid"))
    }
    stages = {
        "unigram": {"kind": "baseline", "method": "ngram", "order": 1},
        "before": {"kind": "evaluate"},
        "main": {"kind": "train", "tasks": {"lm": 1}, "steps": 80, "lr": 0.01, "micro_batch_tokens": 1000},
        "after": {"kind": "evaluate"},
    }
    job = small_job("", tmp_path / "run", model={"encoder_layers": 0}) | {"data": recipe, "stages": stages}
    polymt("run", saved_as(tmp_path / "job.yaml", job))
    before, after = (json.loads((tmp_path / f"run/{x}/perplexity.json").read_text())[0] for x in ("before", "after"))
    assert after["perplexity"] < before["perplexity"] / 2

    picture([0, 0, 0, 2]).save(given := tmp_path / "given.png")
    polymt("generate", tmp_path / "run", given, "--out", tmp_path / "out")
    made = np.asarray(Image.open(tmp_path / "out/given.png"))
    assert made.shape == (6, 6, 3) and np.abs(made[:3] - np.array([255, 0, 0])).max() < 60
    assert "would be overwritten" in refusal("generate", tmp_path / "run", given, "--out", tmp_path)
    assert "completes pictures" in refusal("generate", tmp_path / "run")
