"""Each family computes what transformers' class does, in search and in training."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, strategies
from safetensors.torch import load_file

import polymt as api
from polymt.convert.vocabulary import their_order
from polymt.core.ragged import Ragged, first_occurrences
from polymt.data.batch import Batch
from polymt.data.text.pieces import EOS
from polymt.inference.scoring import log_probabilities
from polymt.inference.search.decoders import ForcedDecoder, Request
from polymt.inference.search.searcher import Searcher
from polymt.models.batch import pack
from polymt.models.io.find import find_model
from polymt.models.kernels.options import KernelOptions
from polymt.models.model import build_model
from tests.language_models.conftest import FAMILIES, chat_tokenizer, random_model
from tests.support import card_example, first_attempts, from_the_hub, long_test, polymt, refusal, weights

LINES = ["Monday, April 5, 2004", "Monday, April 20, and then three more hours", "Ukraine", "Monday, April 5, 2004"]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def prompt_of(tokenizer, line):
    special = tokenizer.special_tokens("en", "de")
    return [*special.before_source, *tokenizer.encode([line])[0], *special.after_source, *special.decoder_prefix]


def their_greedy_output(model, saved, lines):
    tokenizer, order, limits = saved.tokenizer, their_order(saved.tokenizer), Searcher(saved).limits
    theirs = {id_: at for at, id_ in enumerate(order)}
    stops = [theirs[id_] for id_ in (EOS, *tokenizer.line_ends[0]) if id_ in theirs]
    for line in lines:
        prompt = torch.tensor([[theirs[id_] for id_ in prompt_of(tokenizer, line)]])
        most = int(limits(np.array([len(tokenizer.encode([line])[0])]), "en", "de")[0])
        output = model.generate(prompt, do_sample=False, min_new_tokens=1, max_new_tokens=most, eos_token_id=stops)
        yield tokenizer.decode([order[id_] for id_ in output[0, prompt.shape[1] :]])


@pytest.mark.parametrize("family", FAMILIES)
def test_it_searches_and_learns_as_transformers_does_and_exports_back(language_model, family, tmp_path):
    folder = language_model(family)
    model, saved = loaded(folder / "theirs"), find_model(folder / "ours")
    assert first_attempts(folder / "ours", LINES, "en", "de", beam=1) == list(their_greedy_output(model, saved, LINES))

    tokenizer, order = saved.tokenizer, their_order(saved.tokenizer)
    sources, targets = (Ragged.of(tokenizer.encode(lines)) for lines in (LINES, LINES[::-1]))
    batch = Batch.of(sources, targets, tokenizer.special_tokens("en", "de"))
    ours = build_model(saved.config)
    ours.load(saved.weights)
    ours.configure(KernelOptions(kernels=True), torch.float32)
    packed, seen = pack(batch, is_prompted=True), []
    assert len(packed.decoder_rows.ids) < len(packed.target.ids)
    ours.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ours(ours.to_device(packed))
    found = seen[0][packed.labels.decoder_rows[packed.labels.weights > 0]]
    whole, theirs = batch.prompted(), {id_: at for at, id_ in enumerate(order)}
    states = [
        model.model(torch.tensor([[theirs[x] for x in ids]])).last_hidden_state[0]
        for ids in whole.decoder_input.tolist()
    ]
    expected = torch.cat(states)[whole.labels.tokens >= 0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    direction = torch.randn_like(found)
    (found * direction).sum().backward()
    (expected * direction).sum().backward()
    gradients = ours.weights()["decoder_0.self_out.weight"].grad, model.model.layers[0].self_attn.o_proj.weight.grad
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)

    polymt("export", folder / "ours", tmp_path / "back")
    before, after = (load_file(place / "model.safetensors") for place in (folder / "theirs", tmp_path / "back"))
    torch.testing.assert_close({name: tensor.float() for name, tensor in after.items()}, before, atol=1e-7, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").chat_template


def test_gemma_2s_capped_loss_is_that_of_its_logits(language_model):
    searcher = Searcher(find_model(language_model("gemma2") / "ours"), "cpu")
    source, target = searcher.tokenizer.encode(["May", "im Mai"])
    prompt, output = prompt_of(searcher.tokenizer, "May"), [*target, EOS]
    logits = ForcedDecoder(searcher.model, Request.of_one(prompt[:-1], prompt[-1:], len(output))).logits(output)
    rated = log_probabilities(searcher, Ragged.of([source]), Ragged.of([target]), "en", "de")
    assert rated[0] == pytest.approx(float(logits.log_softmax(1)[range(len(output)), output].mean()), abs=1e-4)


def test_the_text_model_of_a_gemma_3_that_also_sees_pictures(toy_recipe, tmp_path):
    tokenizer = chat_tokenizer(toy_recipe)
    text = random_model("gemma3_text", len(tokenizer), **FAMILIES["gemma3_text"]).config.to_dict()
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 4,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "theirs")
    tokenizer.save_pretrained(tmp_path / "theirs")
    polymt("import", tmp_path / "theirs", tmp_path / "ours")
    polymt("export", tmp_path / "ours", tmp_path / "back")
    assert type(loaded(tmp_path / "back")).__name__ == "Gemma3ForCausalLM"


def test_a_base_model_whose_pieces_are_sentencepieces(tmp_path):
    vocab = {
        name: id_
        for id_, name in enumerate(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁aeMy", "▁M"])
    }
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "M")], add_bos_token=True).save_pretrained(
        tmp_path / "theirs"
    )
    random_model("llama", len(vocab)).save_pretrained(tmp_path / "theirs")
    polymt("import", tmp_path / "theirs", tmp_path / "ours")
    saved = find_model(tmp_path / "ours")
    assert saved.tokenizer.pieces()[prompt_of(saved.tokenizer, "May")[0]] == "<s>"
    expected = list(their_greedy_output(loaded(tmp_path / "theirs"), saved, ["May"]))
    assert first_attempts(tmp_path / "ours", ["May"], "en", "de", beam=1) == expected


@given(strategies.lists(strategies.lists(strategies.integers(0, 2), max_size=5), min_size=1, max_size=8))
def test_each_prefix_is_computed_once_where_it_first_occurs(texts):
    prefixes = [tuple(text[: at + 1]) for text in texts for at in range(len(text))]
    assert first_occurrences(Ragged.of(texts)).tolist() == list(map(prefixes.index, prefixes))


def test_an_adapter_is_written_for_peft_and_read_from_it(language_model, tuning_job, tmp_path):
    run, theirs = api.run(tuning_job(tmp_path / "run", "qwen2", lora={"rank": 2})), language_model("qwen2") / "theirs"
    polymt("export", run, tmp_path / "adapter", "--format", "peft")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "theirs"
    adapted = peft.PeftModel.from_pretrained(loaded(theirs), tmp_path / "adapter")
    expected = list(their_greedy_output(adapted, find_model(run), LINES))
    assert expected == first_attempts(run, LINES, "en", "de", beam=1)
    assert expected != first_attempts(run / "initial.model", LINES, "en", "de", beam=1)
    polymt("import", tmp_path / "adapter", tmp_path / "again", "--base", theirs)
    torch.testing.assert_close(weights(tmp_path / "again"), weights(run))

    own = peft.get_peft_model(loaded(theirs), peft.LoraConfig(r=3, use_rslora=True, init_lora_weights=False))
    own.save_pretrained(tmp_path / "own")
    polymt("import", tmp_path / "own", tmp_path / "merged")
    expected = list(their_greedy_output(own, find_model(tmp_path / "merged"), LINES))
    assert first_attempts(tmp_path / "merged", LINES, "en", "de", beam=1) == expected
    assert "no adapter" in refusal("export", tmp_path / "merged", tmp_path / "none", "--format", "peft")


def test_the_model_cards_example_translates(tuned, tmp_path, monkeypatch):
    polymt("export", tuned, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    exec(card_example(tmp_path / "out"), names := {})
    assert [names["translate"](LINES[0])] == first_attempts(tuned, LINES[:1], "en", "de", beam=1)


@long_test
def test_smollm(tmp_path):
    theirs = from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    polymt("import", theirs, tmp_path / "ours")
    expected = list(their_greedy_output(loaded(theirs), find_model(tmp_path / "ours"), LINES[:3]))
    assert first_attempts(tmp_path / "ours", LINES[:3], "en", "de", beam=1) == expected
    polymt("export", tmp_path / "ours", tmp_path / "back")
    before, after = (load_file(place / "model.safetensors") for place in (theirs, tmp_path / "back"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
