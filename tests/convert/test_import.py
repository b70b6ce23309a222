import contextlib
import http.server
import os
import shutil
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file

import polymt as api
from polymt.convert.from_transformers import import_model
from polymt.core.config.languages import known_language
from polymt.data.text.adapt import adapt
from polymt.data.text.pieces import UNK
from polymt.inference.search.decoders import ForcedDecoder, Request
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.results import saved_scores
from polymt.pipeline.stages.export import export
from tests.convert.conftest import FAMILIES, random_model
from tests.support import card_example, first_attempts, from_the_hub, long_test, metrics, polymt, refusal, weights

LINES = ["Monday, March 3, 2025", "in 12 days", "Germany and France"]


def tensors(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_import_translates_as_transformers_documents_it(family, foreign):
    folder, (*_, english, german) = foreign(family), FAMILIES[family]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "theirs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "theirs", src_lang=english)
    tag = tokenizer.get_lang_id("de") if family == "m2m100" else tokenizer.convert_tokens_to_ids(german or "<s>")
    start = {"decoder_start_token_id": 2, "forced_bos_token_id": tag}
    start = {"decoder_start_token_id": tag} if family == "mbart25" else start
    ours, prefix_length = find_model(folder / "ours").tokenizer, 1 if family == "mbart25" else 2
    found = first_attempts(folder / "ours", LINES, "en", "de" if german else "en", beam=1)
    for line, translation in zip(LINES, found, strict=True):
        source = tokenizer(line, return_tensors="pt")
        rules = {"bad_words_ids": [[id_] for id_ in ours.never_generated], "min_length": prefix_length + 1}
        limit = min(3 * (source.input_ids.shape[1] - 2) + 16, 62)
        output = model.generate(
            **source, **start, **rules, num_beams=1, max_length=prefix_length + limit, forced_eos_token_id=None
        )
        assert translation.split() == tokenizer.decode(output[0, prefix_length:], skip_special_tokens=True).split()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_import_exports_unchanged_and_the_cards_examples_run(family, foreign, tmp_path):
    folder = foreign(family)
    saved = find_model(folder / "ours")
    export(saved, tmp_path / "hf", "hf", "float32")
    export(saved, tmp_path / "ct2", "ctranslate2", "float32")
    torch.testing.assert_close(tensors(tmp_path / "hf"), tensors(folder / "theirs"), rtol=0, atol=0)
    before, after = (transformers.AutoTokenizer.from_pretrained(path) for path in (folder / "theirs", tmp_path / "hf"))
    assert type(before) is type(after) and before(LINES).input_ids == after(LINES).input_ids
    assert import_model(str(tmp_path / "hf"), tmp_path / "again").tokenizer.template == saved.tokenizer.template
    for name in ("hf", "ct2"):
        with contextlib.chdir(tmp_path / name):
            exec(card_example(tmp_path / name), {})


def test_the_real_language_lists_are_all_usable(foreign):
    counts = {family: len(find_model(foreign(family) / "ours").tokenizer.tags) for family in FAMILIES}
    assert counts == {"mbart25": 25, "mbart50": 52, "nllb": 202, "m2m100": 100, "bart": 1}
    with pytest.raises(api.PolymtError, match="--from"):
        api.Translator.load(foreign("nllb") / "ours").translate(LINES, "de")


@pytest.mark.parametrize("family", ["mbart25", "nllb"])
def test_an_import_goes_through_every_kind_of_stage(family, foreign, toy_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path / "cache"))
    greedy = {"search": {"beam": 1}}
    job = {
        "run_dir": tmp_path / "run",
        "data": toy_recipe,
        "model": {"init": foreign(family) / "theirs"},
        "train": {"batch_tokens": 400, "lr": 0.02},
        "stages": {
            "before": {"kind": "evaluate", "directions": ["de-fr"], "pivot": "en", **greedy},
            "tune": {"kind": "train", "tasks": {"translate": 0.9, "denoise": 0.1}, "steps": 120},
            "synthetic": {"kind": "backtranslate", "lines": 60, "search": {"sample": True}},
            "final": {"kind": "train", "steps": 2, "corpora": ["synthetic"]},
            "after": {"kind": "evaluate", "directions": ["en-de", "de-fr"], **greedy},
            "release": {"kind": "export", "formats": ["hf", "ctranslate2"]},
        },
    }
    run = api.run(job, [f"data.tokenizer.trim={family == 'nllb'}"])
    assert [(row["method"], row["kind"]) for row in saved_scores(run / "before")] == [
        ("direct", "unknown"),
        ("pivot", "unknown"),
    ]
    assert [row["kind"] for row in saved_scores(run / "after")] == ["synthetic", "supervised"]
    losses = [row["loss"] for row in metrics(run) if row["stage"] == "tune"]
    assert losses[-1] < 0.7 * losses[0]
    assert len(find_model(run).tokenizer.languages) == (3 if family == "nllb" else 25)
    assert "| en-de | supervised |" in (run / "release/hf/README.md").read_text()


def test_old_weights_load_without_running_their_code(foreign, tmp_path):
    folder = shutil.copytree(foreign("mbart50") / "theirs", tmp_path / "old", ignore=lambda *_: ["model.safetensors"])
    state = load_file(foreign("mbart50") / "theirs/model.safetensors")
    torch.save(state, folder / "pytorch_model.bin")
    assert "de, en" in polymt("import", folder, tmp_path / "ours").stdout
    torch.testing.assert_close(weights(tmp_path / "ours"), weights(foreign("mbart50") / "ours"), rtol=0, atol=0)
    assert "would be overwritten" in refusal("import", folder, tmp_path / "ours")

    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(state | {"extra": Runs()}, folder / "pytorch_model.bin")
    with pytest.raises(api.PolymtError, match="cannot import"):
        import_model(str(folder), tmp_path / "other")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("prefix", "changes", "named"),
    [
        ("Pegasus", {}, "it is a PegasusForConditionalGeneration"),
        ("MBart", {"activation_function": "tanh"}, "tanh"),
        ("MBart", {"decoder_ffn_dim": 8}, "decoder_ffn_dim differ"),
        ("MBart", {"tie_word_embeddings": False}, "not tied"),
        ("MBart", {"vocab_size": 100}, "only 100"),
    ],
)
def test_what_polymt_cannot_compute_is_refused_by_name(prefix, changes, named, foreign, tmp_path):
    folder = shutil.copytree(foreign("mbart50") / "theirs", tmp_path / "theirs")
    random_model(prefix, **{"vocab_size": 400} | changes).save_pretrained(folder)
    with pytest.raises(api.PolymtError, match=named):
        import_model(str(folder), tmp_path / "ours")


@long_test
def test_real_bart_matches_transformers_and_exports_equal_tensors(tmp_path):
    source = from_the_hub("facebook/bart-large-cnn")
    saved = import_model(str(source), tmp_path / "ours")
    text, summary = (
        "The tower is 324 metres tall, about the height of an 81-storey building. " * 9,
        "It is a tall tower.",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids, target = tokenizer(text.strip()).input_ids, [2, *tokenizer(summary).input_ids]
    assert ids[1:-1] == saved.tokenizer.encode([text])[0]
    with torch.inference_mode():
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
        expected = model(input_ids=torch.tensor([ids]), decoder_input_ids=torch.tensor([target])).logits[0]
        forced = ForcedDecoder(saved.load(torch.device("cpu")), Request.of_one(ids, target[:1], len(target)))
        gap = (forced.logits([*target[1:], 2]) - expected).abs().max()
    print(f"The logits differ by at most {gap:.1e}")
    assert gap < 1e-3
    export(saved, tmp_path / "hf", "hf", "float32")
    torch.testing.assert_close(tensors(tmp_path / "hf"), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "code", "tag"),
    [
        ("mbart50", "bn", "bn_IN"),
        ("mbart50", "sw", "sw_KE"),
        ("nllb", "ps", "pbt_Arab"),
        ("nllb", "sat", "sat_Beng"),
        ("m2m100", "nb", "__no__"),
    ],
)
def test_a_trained_tag_is_reached_by_the_usual_code_and_outlives_trimming(foreign, tmp_path, family, code, tag):
    base = find_model(foreign(family) / "ours").tokenizer
    assert base.pieces()[base.tags[known_language(code, base.languages)]] == tag
    adapted = adapt(base, {"en": LINES, code: LINES}, trim=True, folder=tmp_path / "adapted")
    assert adapted.pieces()[adapted.tags[code]] == tag and not adapted.template.related


def test_pieces_that_m2m100_lacks_are_unk_only_after_merging(foreign):
    theirs = transformers.AutoTokenizer.from_pretrained(foreign("m2m100") / "theirs")
    ours, lines = find_model(foreign("m2m100") / "ours").tokenizer, ["März in years", "Januar", "Argentina, Dänemark"]
    assert ours.template.absent and UNK in ours.encode(lines)[0]
    assert ours.encode(lines) == theirs(lines, add_special_tokens=False).input_ids


def test_a_refusal_by_the_hub_is_called_that(tmp_path):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        error = refusal("import", "some/model", tmp_path / "out", env=environment)
        server.shutdown()
    assert "the hub answered 403" in error and "connection" not in error
