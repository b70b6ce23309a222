"""Models with one stack, and objectives of one's own, from the config to the export."""

import contextlib
import json
import math
import re

import pytest
import torch
import transformers

import polymt as api
from polymt.core.registry import TEXT_TASKS
from polymt.models.io.find import find_model
from tests.support import ROOT, card_example, metrics, polymt, refusal, saved_as, small_job, weights

LATER = {"scores": {"kind": "evaluate"}, "release": {"kind": "export"}}


def job(data, folder, model, tasks, steps, later=LATER):
    stages = {"main": {"tasks": tasks, "steps": steps}} | later
    return small_job(data, folder, model=model, train={"lr": 0.01, "micro_batch_tokens": 999}, stages=stages)


def run_card(folder):
    names = {}
    with contextlib.chdir(folder):
        exec(card_example(folder), names)
    return names


def loaded_whole(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(("norm", "family"), [("pre", "RobertaPreLayerNorm"), ("post", "Roberta")])
def test_an_encoder_exports_as_roberta_and_starts_a_translation_model(toy_folder, tmp_path, capsys, norm, family):
    tasks = dict.fromkeys(["mlm", "tlm", "camlm", "span_boundary"], 1)
    run = api.run(job(toy_folder, tmp_path / "encoder", {"decoder_layers": 0, "norm": norm}, tasks, 20))
    first, *_, last = metrics(run)
    assert all(last[f"loss/{task}"] < first[f"loss/{task}"] for task in tasks)
    assert {"loss/mlm/de", "loss/tlm/en"} <= {key for row in metrics(run) for key in row}
    assert len(json.loads((run / "scores/retrieval.json").read_text())) == 6
    assert type(loaded_whole(transformers.AutoModelForMaskedLM, run / "release/hf")).__name__ == f"{family}ForMaskedLM"
    assert transformers.AutoTokenizer.from_pretrained(run / "release/hf")("May").input_ids[0] == 0
    run_card(run / "release/hf")
    assert "Two dogs are" in capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(api.PolymtError, match="is encoder-only"):
        api.Translator.load(run)

    later = small_job(toy_folder, tmp_path / "later", train={"freeze": ["encoder"]}) | {"model": {"init": str(run)}}
    grown = api.run(later)
    assert torch.equal(weights(grown)["encoder_1.feed_in.weight"], weights(run)["encoder_1.feed_in.weight"])
    assert find_model(grown).config.decoder_layers == 2
    assert api.Translator.load(grown).translate(["May 3"], "de")[0]


def test_a_decoder_continues_prompts_and_has_the_perplexity_of_its_export(toy_folder, toy_data, tmp_path):
    run = api.run(job(toy_folder, tmp_path / "run", {"encoder_layers": 0}, {"lm": 3, "prefix_lm": 1}, 80))
    model, tokenizer = loaded_whole(transformers.AutoModelForCausalLM, run / "release/hf"), toy_data.tokenizer
    assert type(model).__name__ == "MBartForCausalLM"
    run_card(run / "release/hf")
    decoder_prefix, losses = [2, tokenizer.tags["de"]], []
    for ids in tokenizer.encode(toy_data.test[0].lines("de")):
        logits = model(torch.tensor([decoder_prefix + ids])).logits[0, 1:]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor([*ids, 2]), reduction="none").tolist()
    shown = polymt("evaluate", run, "--test", f"de={toy_data.test[0].path('de')}", "--out", tmp_path / "alone").stdout
    (row,) = json.loads((tmp_path / "alone/perplexity.json").read_text())
    assert row["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert row["perplexity"] < 100 and f"{row['perplexity']:.2f}" in shown

    prompts = ["Montag, 3.", "vor", "Montag, 4."]
    printed = polymt("generate", run, "--lang", "de", "--max-tokens", 9, stdin="\n".join(prompts).encode()).stdout
    starts = (torch.tensor([decoder_prefix + ids]) for ids in tokenizer.encode(prompts))
    assert printed.splitlines() == [tokenizer.decode(model.generate(x, max_new_tokens=9)[0].tolist()) for x in starts]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"encoder_layers": 0}}, "'translate' needs the encoder"),
        ({"model": {"encoder_layers": 0, "decoder_layers": 0}}, "cannot both be 0"),
        (
            {
                "model": {"decoder_layers": 0},
                "stages": {"main": {"tasks": {"mlm": 1}}, "out": {"kind": "export", "formats": ["ctranslate2"]}},
            },
            "exports only as hf",
        ),
        ({"stages": {"main": {"tasks": {"absent:task": 1}}}}, "cannot load the task"),
    ],
)
def test_what_cannot_work_is_refused_before_training(toy_folder, tmp_path, changes, message):
    with pytest.raises(api.PolymtError, match=message):
        api.run(small_job(toy_folder, tmp_path, **changes))
    assert not (tmp_path / "main").exists()


def test_the_manuals_objective_trains(toy_folder, tmp_path, monkeypatch):
    example = (ROOT / "docs/objectives.md").read_text().split("```python\n")[1].split("```")[0]
    assert example.count("\n") < 30
    (tmp_path / "cloze.py").write_text(example)
    monkeypatch.syspath_prepend(tmp_path)
    name = "cloze:hide_second_half"
    run = api.run(job(toy_folder, tmp_path / "run", {}, {name: 1, "translate": 1}, 20, later={}))
    assert metrics(run)[-1][f"loss/{name}"] < metrics(run)[0][f"loss/{name}"] - 1
    assert "neither lm nor prefix_lm" in refusal("generate", run, "--lang", "de")


def test_check_shows_examples_of_every_task(toy_folder, tmp_path):
    config = saved_as(tmp_path / "job.yaml", job(toy_folder, tmp_path / "run", {}, dict.fromkeys(TEXT_TASKS, 1), 5, {}))
    parts = re.split(r"\nmain: (\w+)\n", polymt("check", config, "--examples", 4).stdout)
    shown = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert shown.keys() == set(TEXT_TASKS)
    assert all(text.count(" input ") == text.count(" target ") == 4 for text in shown.values())
    assert shown["span_corruption"].count("<extra_id_0>") == 8
    assert "<mask>" in shown["mlm"] and "<2de>" in shown["translate"]
