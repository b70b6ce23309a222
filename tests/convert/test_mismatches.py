"""Imports and exports agree with the models and libraries that they come from or go to."""

import io
import json
import shutil

import ctranslate2
import pytest
import sentencepiece
import torch
import transformers

import polymt as api
from polymt.core.files import write_lines
from polymt.data.text.lines import read_lines
from polymt.models.io.find import find_model
from tests.convert.test_families import T5_SIZES, family, marian  # noqa: F401
from tests.support import polymt, refusal, small_job


def imported(folder, model, tokenizer=None):
    model.save_pretrained(folder / "theirs")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / "theirs")
    polymt("import", folder / "theirs", folder / "ours")
    return find_model(folder / "ours")


def test_nllb_gets_punctuation_as_it_was_trained_on_it(foreign):
    tokenizer = find_model(foreign("nllb") / "ours").tokenizer
    assert tokenizer.encode(["“May” – it’s…"]) == tokenizer.encode(['"May" - it\'s...'])


def test_words_that_an_imported_tokenizer_lacks_are_carried_through(family):  # noqa: F811
    (made,) = api.Translator.load(family("t5") / "ours").translate(["Łukasz in March, ¥600"], "de", beam=1)
    assert "Łukasz" in made and "¥600" in made


@pytest.mark.filterwarnings("ignore:.*sacremoses")
def test_marians_groups_and_own_codes(toy_recipe, tmp_path):
    texts = {code: list(read_lines(toy_recipe.parent / f"mono.{code}"))[:900] for code in ("en", "de")}
    model, tokenizer = marian(texts, tmp_path, [">>pob<<", ">>por<<"])
    tokenizer.source_lang = "roa"
    own = imported(tmp_path, model, tokenizer).tokenizer
    assert own.languages == ["mul", "pt", "pt-BR"] and own.pieces()[own.tags["pt-BR"]] == ">>pob<<"
    assert polymt("translate", tmp_path / "ours", "--from", "fr", "--to", "pt-BR", stdin=b"Mai\n").stdout.strip()


def test_mt5_spells_rare_characters_in_its_bytes(toy_recipe, tmp_path):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        input=toy_recipe.parent / "mono.en",
        model_writer=(pieces := io.BytesIO()),
        vocab_size=380,
        byte_fallback=True,
        minloglevel=2,
        **ids,
    )
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/spiece.model").write_bytes(pieces.getvalue())
    (tmp_path / "theirs/tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0})
    )
    model = transformers.MT5ForConditionalGeneration(transformers.MT5Config(**T5_SIZES, vocab_size=380))
    own, line = imported(tmp_path, model).tokenizer, "in Łódź <0x41>"
    (ids,), original = own.encode([line]), sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue())
    assert [own.pieces()[id_] for id_ in ids] == original.encode(line, out_type=str) and own.decode(ids) == line


def test_byt5_is_imported_trained_and_exported(toy_recipe, tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(**T5_SIZES | {"n_positions": 128}, vocab_size=384, feed_forward_proj="gated-gelu")
    own = imported(tmp_path, transformers.T5ForConditionalGeneration(config), transformers.ByT5Tokenizer()).tokenizer
    assert len(ids := own.encode(["ɛ ŋ"])[0]) == 5 and own.decode(ids) == "ɛ ŋ"
    run = tuned(tmp_path / "ours", toy_recipe, tmp_path)
    polymt("export", run, tmp_path / "hf")
    assert type(transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")).__name__ == "ByT5Tokenizer"


def test_a_config_with_fewer_layers_than_the_weights_is_refused(foreign, tmp_path):
    folder = shutil.copytree(foreign("mbart50") / "theirs", tmp_path / "theirs")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"decoder_layers": 1})
    )
    assert "more layers than its config.json names" in refusal("import", folder, tmp_path / "ours")


def tuned(model, toy_recipe, folder):
    for code in ("en", "de"):
        write_lines(
            folder / code, [line for line in read_lines(toy_recipe.parent / f"mono.{code}") if line.isascii()][:200]
        )
    recipe = {"root": str(folder), "corpora": [{"files": {"en": "en", "de": "de"}}]}
    main = {"kind": "train", "steps": 1, "batch_tokens": 100}
    return api.run({"run_dir": folder / "run", "data": recipe, "model": {"init": str(model)}, "stages": {"main": main}})


def test_a_tuned_model_keeps_its_tokenizers_class_and_converts_to_ctranslate2(foreign, toy_recipe, tmp_path):
    polymt("export", tuned(foreign("mbart50") / "ours", toy_recipe, tmp_path), tmp_path / "hf")
    assert type(transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")).__name__ == "MBart50Tokenizer"
    ctranslate2.converters.TransformersConverter(str(tmp_path / "hf")).convert(str(tmp_path / "ct2"))
    assert json.loads((tmp_path / "ct2/config.json").read_text())["decoder_start_token"] == "</s>"


def test_ctranslate2s_own_converter_takes_an_export(trained_run, tmp_path):
    polymt("export", trained_run, tmp_path / "hf")
    ctranslate2.converters.TransformersConverter(str(tmp_path / "hf")).convert(str(tmp_path / "ct2"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    source = ["<2de>", *tokenizer.convert_ids_to_tokens(tokenizer("in 12 days").input_ids)]
    (result,) = ctranslate2.Translator(str(tmp_path / "ct2")).translate_batch([source], target_prefix=[["<2de>"]])
    assert tokenizer.convert_tokens_to_string(result.hypotheses[0][1:]) == "in 12 Tagen"


def test_an_exported_unigram_tokenizer_takes_a_typed_tag_for_text(toy_recipe, tmp_path):
    polymt("prepare", toy_recipe, tmp_path / "data", "tokenizer.type=unigram")
    polymt("export", api.run(small_job(tmp_path / "data", tmp_path / "run")), tmp_path / "hf")
    tokenizer, line = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"), "<2de> in</s> <0x41>"
    assert (
        tokenizer(line, add_special_tokens=False).input_ids == find_model(tmp_path / "run").tokenizer.encode([line])[0]
    )
