"""The one module that knows what earlier releases stored. Each function takes what was read, and gives today's form.

Older tokenizers, checkpoints, exports and prepared folders need none: later versions only added keys, which have
defaults. docs/design.md lists the formats.
"""

import math
from typing import Any

import numpy as np

Saved = dict[str, Any]

# By a config section's stored name: each key that the first release lacked, with the value that does what polymt did
# without it. A run that began without the key gets this value, whatever the default has become.
ADDED_KEYS: dict[str, Saved] = {
    "TokenizerSpec": {"upper_case": 0.0, "picture_size": 16},
    "Cleaning": {"placeholders": False, "function": None},
    "Entry": {"documents": "lines"},
    "ModelSpec": {
        "architecture": "transformer",
        "attention": "luong",
        "kernel_width": 5,
        "window": None,
        "family": None,
        "kv_heads": None,
        "norm_type": "layernorm",
        "source_gain": 1.0,
        "speech": None,
        "image": None,
    },
    "TrainSettings": {"optimizer": "adamw", "muon_scale": 1.0, "lora": None, "augment": None, "spec_augment": True}
    | {"context": 0},
    "TrainStage": {"epochs": None, "rivals": []},
    "Lora": {"embeddings": False},
    "Config": {"tensorboard": False},
    "Search": {"int8": False, "shortlist": False, "vote": False, "examples": {}, "shots": None},
    "EvaluateStage": {"context": 0},
    "Taught": {"teacher": []},
    "Cluster": {"communication": "fp32"},
}
_SIZE_KEYS = ("encoder_layers", "decoder_layers", "width", "feed_forward", "heads")
_FIRST_PRESETS = {
    "tiny": (4, 4, 128, 256, 4),
    "small": (3, 3, 256, 1024, 4),
    "base": (6, 6, 512, 2048, 8),
    "large": (12, 12, 1024, 4096, 16),
}
_TASK_HEADS = {"masked_head": "masked", "span_head": "span", "w2v_head": "codes", "ctc_head": "ctc"}
# Up to model format 2, a phrase pair had one score, only unknown words were copied, and nothing was guessed.
FIXED_PHRASE_WEIGHTS = {
    "forward": 1.0, "words": 0.6, "phrases": 0.2, "distance": -0.3, "bitext_model": 0.5,
    "copied_name": -10.0, "copied_word": -10.0, "copied_known": -1e4, "guessed": -1e4,
}  # fmt: skip


def upgrade_section(stored_as: str, values: Saved) -> Saved:
    """Of a run that has begun. The first release's `norm: auto` meant post-norm for the sizes of `tiny`."""
    if stored_as != "ModelSpec" or values.get("norm") != "auto":
        return values
    preset = _FIRST_PRESETS.get(str(values.get("preset")), [None] * len(_SIZE_KEYS))
    sizes = tuple(
        size if values.get(key) is None else values[key] for key, size in zip(_SIZE_KEYS, preset, strict=True)
    )
    return values | {"norm": "post" if sizes == _FIRST_PRESETS["tiny"] else "pre"}


def upgrade_history(saved: Saved) -> Saved:
    """What a model or an export was trained on."""
    return {"tasks": [], "knows_import": False, "usual_length": None, "measured": [], "forgotten": []} | saved


def upgrade_model(saved: Saved) -> Saved:
    """`model.json`. Up to format 2, each task head and modality had a key, and T5's traits followed from one."""
    if saved["format"] > 2:
        return saved
    config = {key: value for key, value in saved["shape"].items() if not key.startswith("lora_")}
    config["task_heads"] = sorted(head for key, head in _TASK_HEADS.items() if config.pop(key, False))
    config["modalities"] = {name: settings for name in ("speech", "image") if (settings := config.pop(name, None))}
    if config.get("positions") == "relative":
        config |= {"norm_type": "rmsnorm", "bias": False}
    return {"adapter": None} | saved | {"shape": config, "trained_on": upgrade_history(saved["trained_on"])}


def upgrade_ngrams(saved: Saved) -> Saved:
    """Up to model format 2, grams were strings in JSON."""
    chances = {"<s>": 0.0, "</s>": -math.log(saved["vocabulary"])} | saved["log_probabilities"]
    words = {word: number for number, word in enumerate(gram for gram in chances if " " not in gram)}
    rows, keys = {"": 0}, [-1]
    for length in range(max(gram.count(" ") for gram in chances) + 1):
        parts = {gram: gram.rpartition(" ") for gram in chances if gram.count(" ") == length}
        keyed = [(rows[context] * (len(words) + 1) + words[word], gram) for gram, (context, _, word) in parts.items()]
        for key, gram in sorted(keyed):
            rows[gram] = len(keys)
            keys.append(key)
    return {
        "words": list(words),
        "keys": np.array(keys),
        "shorter": np.array([rows[gram.partition(" ")[2]] for gram in rows]),
        "log_probabilities": np.array([chances.get(gram, -math.log(saved["vocabulary"])) for gram in rows]),
        "backoffs": np.array([saved["backoffs"].get(gram, 0.0) for gram in rows]),
    }


def upgrade_phrase_table(saved: Saved) -> Saved:
    """Up to model format 2, it was JSON: for each phrase, its translations of up to 5 words and their scores."""
    entries, words = [entry for of_phrase in saved.values() for entry in of_phrase], dict[str, int]()
    targets = [[words.setdefault(word, len(words)) for word in text.split(" ")] for text, _ in entries]
    return {
        "sources": list(saved),
        "source_counts": np.full(len(saved), 100.0),  # not known; enough that no word counts as rare
        "lengths": np.array(list(map(len, saved.values())), int),
        "words": list(words),
        "targets": np.array([(numbers + [-1] * 5)[:5] for numbers in targets], int).reshape(-1, 5),
        "features": np.array([[score, 0, 0, 0, 0, 0] for _, score in entries]).reshape(-1, 6),
        "in_order": np.full((len(entries), 2), 0.5),
    }


def upgrade_stage_record(saved: Saved) -> Saved:
    return {"diverged": False} | saved


def upgrade_synthetic_corpus(saved: Saved) -> Saved:
    """In the first release, each lay in a folder that its language named."""
    return {"folder": saved["languages"][0]} | saved


def upgrade_tokenizer_settings(saved: Saved) -> Saved:
    """Those that a prepared folder records. Both releases left out the keys that changed nothing."""
    return ADDED_KEYS["TokenizerSpec"] | saved if "vocab_size" in saved else saved


def upgrade_set_settings(saved: Saved, now: Saved) -> Saved:
    """Those of a prepared corpus. Its shards stand as they are, so a rule that became a default counts as `now`."""
    saved = ADDED_KEYS["Entry"] | saved
    if "clean" not in saved or "clean" not in now:
        return saved
    return saved | {"clean": ADDED_KEYS["Cleaning"] | {"placeholders": now["clean"]["placeholders"]} | saved["clean"]}


def upgrade_evaluation(saved: Saved, text: str, holds_that_text: bool) -> Saved:
    """`evaluation.json`. The first release took the text's fingerprint before it was normalized."""
    return saved | {"text": text} if holds_that_text else saved


def upgrade_score_row(saved: Saved, other: Saved) -> Saved:
    """The first release kept no checksum of the sources, so they count as those of the `other` row."""
    return {"sources": other.get("sources")} | saved
