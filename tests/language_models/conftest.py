"""Small random language models of transformers' real classes."""

import pytest
import tokenizers
import torch
import transformers

import polymt as api
from polymt.convert.from_transformers import import_model
from polymt.data.text.lines import read_lines
from polymt.data.text.wording import Wording

CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 128}
BY_LAYER = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 10_000.0},
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3 | SCALED, "tie_word_embeddings": True},
    "smollm3": {"no_rope_layers": [1, 0]},
    "mistral": {"sliding_window": 5},
    "qwen2": {"rope_parameters": YARN | SCALED},
    "qwen3": {"head_dim": 12, "use_sliding_window": True} | SLIDING,
    "gemma": {"head_dim": 12},
    "gemma2": {"head_dim": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0} | SLIDING,
    "gemma3_text": {"head_dim": 12, "query_pre_attn_scalar": 20, "rope_parameters": BY_LAYER} | SLIDING,
}


def chat_tokenizer(toy_recipe):
    lines = [line for code in ("en", "de") for line in list(read_lines(toy_recipe.parent / f"mono.{code}"))[:900]]
    lines += [f"user\n{Wording.of('en', 'de').message([('a.', 'b.')], '')}assistant"] * 50
    whole = tokenizers.Tokenizer(tokenizers.models.BPE())
    whole.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole.decoder = tokenizers.decoders.ByteLevel()
    alphabet, special = tokenizers.pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    whole.train_from_iterator(lines, trainer)
    whole.add_tokens(["<think>", ".\n"])  # as in Qwen 3, neither is special
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token=special[0], chat_template=CHAT)


def random_model(family, vocab_size, noise=0.2, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 512}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": vocab_size}
    ids = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | ids | changes)
    )
    with torch.no_grad():
        for parameter in model.parameters():  # so that biases and norms matter too. Published weights are in bf16
            parameter.copy_((parameter + torch.randn_like(parameter) * noise).bfloat16())
    return model.eval()


@pytest.fixture(scope="session")
def language_model(once, toy_recipe):
    """`language_model(family)` is a folder with `theirs/`, as transformers saves it, and `ours/`, its import."""

    def folder_of(family):
        def make(folder):
            tokenizer = chat_tokenizer(toy_recipe)
            random_model(family, len(tokenizer), **FAMILIES[family]).save_pretrained(folder / "theirs")
            tokenizer.save_pretrained(folder / "theirs")
            import_model(str(folder / "theirs"), folder / "ours")

        return once(f"language-model-{family}", make)

    return folder_of


@pytest.fixture(scope="session")
def tuning_job(language_model, toy_recipe):
    def job(run, family="llama", steps=4, **train):
        def named(name, lines):
            return [{"files": {code: f"{name}.{code}" for code in ("en", "de")}, "lines": lines}]

        return {
            "run_dir": str(run),
            "data": {
                "root": str(toy_recipe.parent),
                "corpora": named("en-de", "1-2000"),
                "valid": named("valid", "1-10"),
            },
            "model": {"init": str(language_model(family) / "ours"), "dropout": 0},
            "train": {"batch_tokens": 100, "lr": 0.004, "log_every": 1, "checkpoint_every": 2, "epsilon": 1e-6} | train,
            "cluster": {"threads": 1, "device": "cpu"},
            "stages": {"main": {"kind": "train", "steps": steps, "directions": ["en-de"]}},
        }

    return job


@pytest.fixture(scope="session")
def tuned(once, tuning_job):
    """It has learnt to translate dates."""
    settings = {"steps": 250, "batch_tokens": 200, "lr": 0.02, "checkpoint_every": 250, "label_smoothing": 0}
    return once("tuned-language-model", lambda folder: api.run(tuning_job(folder / "run", **settings))) / "run"
