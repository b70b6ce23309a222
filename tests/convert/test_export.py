import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import polymt as api
from polymt.convert import to_ctranslate2, to_transformers
from polymt.convert.from_transformers import import_model
from polymt.core.config.recipe import TokenizerSpec
from polymt.data.text.lines import normalize, read_lines
from polymt.data.text.tokenizer import Tokenizer
from polymt.models.io.find import find_model
from polymt.pipeline.stages.export import export
from tests.support import LONG, card_example, polymt, refusal, shared, small_job, weights

TYPED = ["a </s> b", "<2de> typed", "<2de><mask><unk><0x0A>", "  two  spaces \u2581 ", "e\u0301\ttab", ""]


@pytest.fixture(scope="session")
def exported(once, trained_run):
    def make(folder):
        polymt("export", trained_run, folder / "hf", "--format", "hf")
        export(find_model(trained_run), folder / "float32", "ctranslate2", "float32")
        export(find_model(trained_run), folder / "int8", "ctranslate2", "int8")

    return once("exported", make)


def test_the_card_translates_like_polymt_where_polymt_cannot_be_imported(exported, trained_run, toy_data):
    lines = toy_data.test[0].lines("en")
    program = f"import json, sys\nsys.modules['polymt'] = None\n{card_example(exported / 'hf')}\n"
    program += f"print(json.dumps([translate(line, '<2fr>', num_beams=1) for line in {lines!r}]))"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=exported / "hf", text=True)
    expected = api.Translator.load(trained_run).translate(lines, "fr", beam=1, split=False)
    assert json.loads(printed.splitlines()[-1]) == expected
    card = (exported / "hf/README.md").read_text()
    assert "en-de: " in card and "| de-fr | synthetic |" in card and "zero-shot" not in card
    assert "would be overwritten" in refusal("export", trained_run, exported / "hf")


@pytest.mark.parametrize(("quantization", "share"), [("float32", 1), ("int8", 0.8)])
def test_ctranslate2_translates_like_polymt(quantization, share, exported, trained_run, toy_data):
    lines, names = toy_data.test[0].lines("en"), {}
    with contextlib.chdir(exported / quantization):
        exec(card_example(exported / quantization), names)
    expected = api.Translator.load(trained_run).translate(lines, "de", beam=1, split=False)
    same = [names["translate"](line, "<2de>", beam_size=1) == own for line, own in zip(lines, expected, strict=True)]
    assert sum(same) >= share * len(lines)


def test_the_trainer_fine_tunes_an_export(exported, toy_data, tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(exported / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported / "hf")
    tag = tokenizer.convert_tokens_to_ids("<2de>")
    examples = [
        {"input_ids": [tag, *tokenizer(line).input_ids], "labels": [tag, *tokenizer(line.lower()).input_ids]}
        for line in toy_data.test[0].lines("en")
    ]
    options = {"max_steps": 30, "learning_rate": 0.003, "logging_steps": 10, "save_strategy": "no", "use_cpu": True}
    trainer = transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(tmp_path, **options),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        examples,
    )
    trainer.train()
    first, _, last = (row["loss"] for row in trainer.state.log_history if "loss" in row)
    assert last < 0.7 * first


def test_an_export_comes_back_as_it_left(exported, trained_run, tmp_path):
    again, saved = import_model(str(exported / "hf"), tmp_path / "again"), find_model(trained_run)
    assert again.config == replace(saved.config, family="mbart")
    assert (again.history, again.tokenizer.template) == (saved.history, saved.tokenizer.template)
    torch.testing.assert_close(weights(tmp_path / "again"), weights(trained_run), rtol=0, atol=0)


def test_a_post_norm_model_exports_as_a_stage(toy_folder, tmp_path):
    release = {"kind": "export", "formats": ["hf", "ctranslate2"]}
    run = api.run(small_job(toy_folder, tmp_path, model={"norm": "post"}, stages={"release": release}))
    assert transformers.AutoConfig.from_pretrained(run / "release/hf").model_type == "bart"
    assert (run / "release/ctranslate2/model.bin").exists()


@pytest.mark.parametrize("target", [("hf", "float32"), ("ctranslate2", "float32"), ("ctranslate2", "int8")])
def test_a_wrong_export_is_caught_and_leaves_nothing(target, trained_run, tmp_path, monkeypatch):
    family_for = to_transformers.family_for
    monkeypatch.setattr(to_transformers, "family_for", lambda shape: family_for(replace(shape, activation="relu")))
    monkeypatch.setattr(to_ctranslate2, "math", type("NoScale", (), {"sqrt": lambda _: 1.0}))
    with pytest.raises(api.PolymtError, match="the check failed"):
        export(find_model(trained_run), tmp_path / "out", *target)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def their_tokenizer(exported):
    return transformers.AutoTokenizer.from_pretrained(exported / "hf")


@given(st.lists(st.sampled_from([*TYPED, "März", " ", "\u00a0"]) | st.text(max_size=5), max_size=6).map("".join))
def test_the_exported_tokenizer_gives_the_same_ids_for_any_text(their_tokenizer, toy_data, text):
    assert their_tokenizer(text).input_ids == [*toy_data.tokenizer.encode([text])[0], 2]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "character"])
def test_the_exported_tokenizer_gives_the_same_ids_on_every_ntrex_line(kind, tmp_path):
    files = [list(read_lines(path)) for path in sorted(shared("data/ntrex").glob("newstest*"))]
    assert len(files) == 24
    sample = [normalize(line) for lines in files for line in lines[:60]]
    ours = Tokenizer.train(sample, ["de", "en"], TokenizerSpec(type=kind, vocab_size=5000), tmp_path / "ours")
    to_transformers.write_tokenizer(ours, 256, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    # Unigram may match a typed tag, if the vocabulary lacks one of its characters.
    lines = [line for lines in files for line in lines[:: 1 if kind == "bpe" or LONG else 8]] + TYPED * (
        kind != "unigram"
    )
    found, expected = theirs(lines, add_special_tokens=False).input_ids, ours.encode(lines)
    assert [line for line, a, b in zip(lines, found, expected, strict=True) if a != b] == []
    assert theirs.decode(found[-500:]) == ours.decode_all(expected[-500:])
