"""Marian, T5, GPT-2 and BERT, as small random models of transformers' real classes."""

import contextlib
import io
import json
import warnings

import pytest
import sentencepiece
import torch
import transformers

import polymt as api
from polymt.convert.from_transformers import import_model
from polymt.convert.vocabulary import their_order
from polymt.data.text.lines import read_lines
from polymt.models.io.edit import BY_PIECE
from polymt.models.io.find import find_model
from polymt.pipeline.stages.export import export
from tests.convert.conftest import random_model
from tests.support import (
    assert_same_training,
    card_example,
    first_attempts,
    long_test,
    metrics,
    refusal,
    slow,
    small_job,
    weights,
)

LINES = ["Monday, March 3, 2025", "in 12 days", "Germany and France"]
T5_SIZES = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
T5_SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "n_positions": 64}
BERT_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TRANSLATORS = ["marian", "marian-tags", "t5", "flan-t5", "mt5", "madlad"]
KINDS = dict.fromkeys(TRANSLATORS, "Seq2SeqLM") | {"gpt2": "CausalLM", "bert": "MaskedLM", "xlm-r": "MaskedLM"}


def unigrams(lines, path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=150, hard_vocab_limit=False, minloglevel=2
    )
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(pieces.id_to_piece(id_), pieces.get_score(id_)) for id_ in range(3, len(pieces))]


def marian(texts, folder, tags):
    names = {name for code in texts for name, _ in unigrams(texts[code], folder / f"{code}.spm")} - {"▁and", "▁und"}
    vocabulary = {name: id_ for id_, name in enumerate(["</s>", "<unk>", *sorted(names), *tags, "<pad>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    files = (str(folder / name) for name in ("en.spm", "de.spm", "vocab.json"))
    ids = {"pad_token_id": len(vocabulary) - 1, "decoder_start_token_id": len(vocabulary) - 1, "eos_token_id": 0}
    model = random_model("Marian", len(vocabulary), activation_function="swish", scale_embedding=True, **ids)
    for stack in (model.model.encoder, model.model.decoder):
        stack.embed_positions.weight.data = stack.embed_positions.create_weight()
    model.final_logits_bias.normal_()
    return model, transformers.MarianTokenizer(*files, source_lang="en", target_lang="gem" if tags else "de")


def t5(name, texts, folder):
    pieces = unigrams(texts["en"] + texts["de"] + ["translate English to German:"] * 50, folder / "spm")
    tags = [(f"<2{code}>", 0.0) for code in ("en", "de", "fr")] * (name == "madlad")
    tokenizer = transformers.T5Tokenizer([(x, 0.0) for x in ("<pad>", "</s>", "<unk>")] + tags + pieces, extra_ids=4)
    settings = T5_SIZES | {"vocab_size": len(tokenizer) + 3}
    settings |= {} if name == "t5" else {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    settings |= {"task_specific_params": {"translation_en_to_de": {}}} if name in ("t5", "flan-t5") else {}
    prefix = "MT5" if name == "mt5" else "T5"
    config = getattr(transformers, f"{prefix}Config")(**settings)
    model = getattr(transformers, f"{prefix}ForConditionalGeneration")(config)
    if name != "t5":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.3)
    return model, tokenizer


def one_stack(name, texts, folder):
    lines = texts["en"] + texts["de"]
    if name == "xlm-r":
        first = [(x, 0.0) for x in ("<s>", "<pad>", "</s>", "<unk>")]
        tokenizer = transformers.XLMRobertaTokenizer([*first, *unigrams(lines, folder / "spm"), ("<mask>", 0.0)])
        config = transformers.XLMRobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=66, **BERT_SIZES)
        return transformers.XLMRobertaForMaskedLM(config), tokenizer
    empty = transformers.BertTokenizer(do_lower_case=False) if name == "bert" else transformers.GPT2Tokenizer()
    tokenizer = empty.train_new_from_iterator([lines], 400, show_progress=False)
    if name == "bert":
        config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=64, **BERT_SIZES)
        return transformers.BertForMaskedLM(config), tokenizer
    ids = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=2, n_head=2, n_positions=64, **ids)
    return transformers.GPT2LMHeadModel(config), tokenizer


@pytest.fixture(scope="session")
def family(once, toy_recipe):
    """`family(name)` is a folder with `theirs/`, as transformers saves it, and `ours/`, imported from that."""

    def make(name, folder):
        texts = {code: list(read_lines(toy_recipe.parent / f"mono.{code}"))[:900] for code in ("en", "de")}
        torch.manual_seed(0)
        warnings.filterwarnings("ignore", ".*sacremoses")
        if name.startswith("marian"):
            model, tokenizer = marian(texts, folder, [">>deu<<", ">>nld<<"] * (name == "marian-tags"))
        else:
            model, tokenizer = (t5 if name in TRANSLATORS else one_stack)(name, texts, folder)
            for parameter in model.parameters():
                parameter.data += torch.randn_like(parameter) * 0.3  # so that biases and norms matter too
        model.save_pretrained(folder / "theirs")
        tokenizer.save_pretrained(folder / "theirs")
        import_model(str(folder / "theirs"), folder / "ours")

    return lambda name: once(f"family-{name}", lambda folder: make(name, folder))


def loaded(name, folder):
    model, report = getattr(transformers, f"AutoModelFor{KINDS[name]}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", TRANSLATORS)
def test_it_translates_as_transformers_documents_it(family, name):
    model, tokenizer = loaded(name, family(name) / "theirs")
    prefix = {"marian": "", "marian-tags": ">>deu<< ", "madlad": "<2de> "}.get(name, "translate English to German: ")
    prefix, to = ("translate English to English: ", "en") if name == "mt5" else (prefix, "de")
    ours = first_attempts(family(name) / "ours", LINES, "en", to, beam=1)
    own = find_model(family(name) / "ours").tokenizer
    banned = [own.pieces()[id_] for id_ in own.never_generated]
    banned = [
        [id_] for id_ in [*map(tokenizer.get_vocab().get, banned), *range(len(tokenizer), model.config.vocab_size)]
    ]
    for line, translation in zip(LINES, ours, strict=True):
        limit = min(3 * len(own.encode([line])[0]) + 16, 64 - own.overhead)
        rules = {"bad_words_ids": [x for x in banned if x != [None]], "min_length": 2, "forced_eos_token_id": None}
        output = model.generate(**tokenizer(prefix + line, return_tensors="pt"), max_new_tokens=limit, **rules)
        assert translation.split() == tokenizer.decode(output[0], skip_special_tokens=True).split()


def test_marian_cuts_each_side_with_its_own_pieces(family):
    tokenizer, ours = loaded("marian", family("marian") / "theirs")[1], find_model(family("marian") / "ours").tokenizer
    line = "Montag, Deutschland und Frankreich"
    expected = [tokenizer(line).input_ids[:-1], tokenizer(text_target=line).input_ids[:-1]]
    found = [[ours.pieces()[id_] for id_ in ours.encode([line], code)[0]] for code in ("en", "de")]
    assert found == list(map(tokenizer.convert_ids_to_tokens, expected)) and found[0] != found[1]


def test_a_direction_that_t5_has_no_prompt_for_is_refused(family):
    arguments = ["translate", family("t5") / "ours", "--from", "de", "--to", "en"]
    assert "never trained to translate from de into en" in refusal(*arguments, stdin=b"Mai\n")


@pytest.mark.parametrize("name", KINDS)
def test_it_exports_as_it_came_and_imports_again(family, name, tmp_path):
    saved = find_model(family(name) / "ours")
    formats = ["hf", "ctranslate2"] if name in TRANSLATORS else ["hf"]
    for format_ in formats:
        export(saved, tmp_path / format_, format_, "float32")
        with contextlib.chdir(tmp_path / format_):
            exec(card_example(tmp_path / format_), {})
    (before, tokenizer), (after, same) = loaded(name, family(name) / "theirs"), loaded(name, tmp_path / "hf")
    assert (type(before), type(tokenizer)) == (type(after), type(same))
    ids = tokenizer(LINES[0], return_tensors="pt").input_ids
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name in TRANSLATORS else {})
    torch.testing.assert_close(after(**inputs).logits, before(**inputs).logits, atol=1e-4, rtol=0)
    again = import_model(str(tmp_path / "hf"), tmp_path / "again")
    assert (again.tokenizer.fingerprint, again.history) == (saved.tokenizer.fingerprint, saved.history)


def kernel_options(family, name, recipe, run, **changes):
    tasks = {"gpt2": {"lm": 1}}.get(name, {"translate": 1})
    job = small_job(recipe, run, train={"lr": 0.01, "epsilon": 1e-6}, stages={"main": {"tasks": tasks}})
    job["model"] = {"init": str(family(name) / "ours"), "dropout": 0}
    return api.run(job, [f"{key}={json.dumps(value)}" for key, value in changes.items()])


@pytest.fixture(scope="session")
def small_recipe(once, toy_recipe):
    def make(folder):
        files = {"en": "en-de.en", "de": "en-de.de"}
        sets = {"corpora": [{"files": files, "lines": "21-300"}], "valid": [{"files": files, "lines": "1-20"}]}
        (folder / "recipe.yaml").write_text(json.dumps({"root": str(toy_recipe.parent), **sets}))

    return once("small-recipe", make) / "recipe.yaml"


@pytest.mark.parametrize("name", KINDS)
def test_it_is_fine_tuned_and_exported_and_imported_again(family, name, small_recipe, tmp_path):
    trims = {"data.tokenizer.trim": name in ("marian", "t5", "bert"), "stages.out": {"kind": "export"}}
    run = kernel_options(family, name, small_recipe, tmp_path / "run", **trims)
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"]
    assert find_model(run).config.translates == (name != "gpt2"), "an encoder gains a decoder"
    with contextlib.chdir(run / "out/hf"):
        exec(card_example(run / "out/hf"), {})
    import_model(str(run / "out/hf"), tmp_path / "again")
    rows = their_order(find_model(run).tokenizer)  # an export has no rows for the pieces that only polymt uses
    again, tuned = (
        {k: v[rows] if k in BY_PIECE else v for k, v in weights(x).items()} for x in (tmp_path / "again", run)
    )
    torch.testing.assert_close(again, tuned)


@slow
@pytest.mark.parametrize(
    ("name", "lora", "layout"),
    [
        pytest.param("flan-t5", None, {"zero": 3}, marks=long_test),
        ("marian", None, {"pipeline_stages": 2}),
        ("t5", {"rank": 2}, {"zero": 3}),
        pytest.param("t5", {"rank": 2}, {"pipeline_stages": 2}, marks=long_test),
        *(
            pytest.param(name, None, {"zero": zero}, marks=long_test)
            for name in ("flan-t5", "marian")
            for zero in range(3)
        ),
    ],
    ids=str,
)
def test_every_layout_fine_tunes_alike(family, small_recipe, ray_address, tmp_path, name, lora, layout):
    settings = {"train.lora": lora, "stages.main.steps": 4, "train.lr": 0.001}  # a high rate would amplify rounding
    cluster = {"cluster": {"workers": 2, "threads": 1, "address": ray_address, **layout}}
    alone = kernel_options(family, name, small_recipe, tmp_path / "alone", **settings)
    assert_same_training(
        kernel_options(family, name, small_recipe, tmp_path / "run", **settings, **cluster), alone, 3e-4
    )
