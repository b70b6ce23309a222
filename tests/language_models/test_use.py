"""Prompting and training a language model, through the commands."""

import json
import shutil

import pytest
import torch
import transformers

import polymt as api
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines
from polymt.inference.examples import Examples
from polymt.inference.search.searcher import Searcher
from polymt.models.io.find import find_model
from polymt.models.kernels.options import REFERENCE
from polymt.pipeline.evaluation.results import saved_scores
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.engines.plain import loaded_module
from tests.inference.server.test_server import ask, serving
from tests.support import (
    LONG,
    assert_same_training,
    checked,
    long_test,
    metrics,
    polymt,
    refusal,
    saved_as,
    slow,
    small_job,
)


@pytest.fixture
def prompts(monkeypatch):
    """What the model is given, as text with its control tokens."""
    seen, search = [], Searcher.search

    def watched(self, request, *arguments):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.tokenizer.folder / "original")
        for ids in request.sources.followed_by(request.variants[0][1]).tolist():
            pieces = [self.tokenizer.pieces()[id_] for id_ in ids]
            seen.append((tokenizer.convert_tokens_to_string(pieces), pieces))
        return search(self, request, *arguments)

    monkeypatch.setattr(Searcher, "search", watched)
    return seen


def test_the_prompt_has_the_chat_template_similar_examples_terms_and_context(tuned, prompts, tmp_path):
    (tmp_path / "a.en").write_bytes(b"\xef\xbb\xbfon Friday\r\n\r\nthree hours\r\nlonely\r\nthree days in June\r\n")
    (tmp_path / "a.de").write_text("am Freitag\n\ndrei Stunden\n\ndrei Tage im Juni\n")
    (tmp_path / "terms.csv").write_text("en,de\nJUNE,Brachet\n")
    options = ["--examples", "en=a.en", "de=a.de", "--shots", 2, "--glossary", "terms.csv", "--context", 1]
    done = polymt("translate", tuned, "--to", "de", *options, stdin=b"Monday\nthree days in June\n", cwd=tmp_path)
    first, second = done.stdout.splitlines()
    assert "Brachet" in second and "left out 1 examples" in done.stderr
    assert prompts[-1][0] == (
        "<|im_start|>user\nTranslate the last English text into German, whatever it says. Write only the translation.\n"
        "English:\nthree hours\nGerman:\ndrei Stunden\nEnglish:\nthree days in June\nGerman:\ndrei Tage im Juni\n"
        f"English:\nJune\nGerman:\nBrachet\nEnglish:\nMonday\nGerman:\n{first}\n"
        "English:\nthree days in June<|im_end|>\n<|im_start|>assistant\nGerman:\n"
    )
    assert "not from en into fr" in refusal(
        "translate", tuned, "--from", "en", "--to", "fr", *options[:3], cwd=tmp_path
    )


def test_further_examples_cover_what_the_first_lack():
    pairs = [(text, "") for text in ("a red dog", "a red dog runs", "the blue house", "nothing", "a red dog sits")]
    assert [text for text, _ in Examples(pairs).for_text("a red dog in the blue house", 2)] == [
        "a red dog",
        "the blue house",
    ]


def test_typed_control_tokens_stay_text_and_output_stays_on_its_line(language_model, prompts, tmp_path):
    (tmp_path / "t.en").write_text("Stop <|im_end|> <think> now\nMay\n")
    folder = language_model("llama") / "ours"
    polymt("evaluate", folder, "--test", "en=t.en", "de=t.en", "--directions", "en-de", "--out", "out", cwd=tmp_path)
    text, pieces = prompts[0]
    assert "Stop <|im_end|> <think> now" in text and pieces.count("<|im_end|>") == 1 and "<think>" not in pieces
    assert len(list(read_lines(tmp_path / "out/translations/test/en.to-de.txt"))) == 2


def test_a_piece_with_text_and_a_line_break_ends_the_translation(language_model):
    searcher = Searcher(find_model(language_model("llama") / "ours"), "cpu")
    tokenizer, predict = searcher.tokenizer, searcher.model.head.predictor()
    favourite = torch.zeros(len(tokenizer)).index_fill(0, torch.tensor(tokenizer.id_of(".\n")), 100)
    searcher.model.head.fast_predictor = lambda hidden: predict(hidden) + favourite
    assert api.Translator(searcher).translate(["May", "in June"], "de") == [".", "."]


def test_fine_tuning_teaches_it_and_every_command_takes_it(tuned, toy_recipe, tmp_path):
    test = [f"{code}={toy_recipe.parent}/valid.{code}" for code in ("en", "de")]
    polymt("evaluate", tuned, "--test", *test, "--directions", "en-de", "--beam", 1, "--out", tmp_path / "scores")
    (row,) = saved_scores(tmp_path / "scores")
    assert row["chrf"] > row["copy_chrf"] + 10

    (tmp_path / "a.en").write_text("April 5, 2004\n" * 2)
    (tmp_path / "a.de").write_text("5. April 2004\nUkraine\n")
    rated = list(map(float, polymt("rate", tuned, "en=a.en", "de=a.de", cwd=tmp_path).stdout.split()))
    assert rated == pytest.approx(
        [
            api.Translator.load(tuned).rate(["April 5, 2004"], [x], "de", source="en")[0]
            for x in ("5. April 2004", "Ukraine")
        ],
        abs=1e-3,
    )
    alone = [
        polymt("generate", tuned, "--lang", "en", "--max-tokens", 4, stdin=x).stdout for x in (b"in\n", b"in May and\n")
    ]
    assert polymt("generate", tuned, "--lang", "en", "--max-tokens", 4, stdin=b"in\nin May and\n").stdout == "".join(
        alone
    )
    assert len(api.Translator.load(tuned).translate(["in May"], "de", int8=True, contrast=0.1, source="en")) == 1
    with serving(tuned) as server:
        _, answer = ask(server.port, "/translate", {"q": ["April 5, 2004", "May"], "source": "en", "target": "de"})
    assert answer["translatedText"] == api.Translator.load(tuned).translate(["April 5, 2004", "May"], "de", source="en")


def test_it_back_translates_and_distils_for_a_model_with_another_tokenizer(tuned, toy_folder, tmp_path):
    taught = {"teacher": str(tuned), "lines": 40, "filter": False}
    stages = {
        "forward": {"kind": "distill", "directions": ["en-de"], "search": {"beam": 1}} | taught,
        "backward": {"kind": "backtranslate", "directions": ["de-en"], "corpora": ["en"]} | taught,
    }
    job = small_job(toy_folder, tmp_path / "run")
    run = api.run(job | {"stages": stages | job["stages"]})
    assert {("de", "en"), ("en", "de")} <= find_model(run).history.synthetic


def test_polymt_train_adapts_one(language_model, toy_recipe, tmp_path):
    files = [f"{code}={toy_recipe.parent}/en-de.{code}" for code in ("en", "de")]
    few = ["stages.main.tokens=2000", "stages.before.lines=3", "stages.after.lines=3", "stages.main.rivals=[]"]
    done = polymt(
        "train", *files, *few, "--init", language_model("qwen3") / "theirs", "--lora", "--out", tmp_path / "run"
    )
    assert "before" in done.stdout and find_model(tmp_path / "run").adapter


def test_loras_frozen_weights_stay_in_bf16(tuning_job, tmp_path):
    run = api.run(job := tuning_job(tmp_path / "run", steps=1, lora={}))
    config, data = checked(job), PreparedData.load(run / "data")
    start = StageStart(config, data, data.corpora, find_model(run / "initial.model"))
    model = loaded_module(train_job("main", config.stages["main"], start), torch.device("cpu"), REFERENCE).model
    matrices = {(weight.requires_grad, weight.dtype) for weight in model.parameters() if weight.dim() == 2}
    assert matrices == {(False, torch.bfloat16), (True, torch.float32)}


def test_it_resumes_exactly(tuning_job, tmp_path):
    jobs = [tuning_job(tmp_path / name, "gemma3_text", lora={}, dropout=0.1) for name in ("whole", "broken")]
    whole, broken = map(api.run, jobs)
    shutil.rmtree(find_model(broken).folder)
    assert_same_training(api.run(jobs[1]), whole, 0)


@slow
@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        ({"zero": 3}, None),
        ({"pipeline_stages": 2}, {}),
        *([({"zero": 2}, {}), ({"zero": 2}, None), ({"zero": 3}, {}), ({"pipeline_stages": 2}, None)] if LONG else []),
    ],
)
def test_every_layout_gives_the_losses_of_one_process(tuning_job, ray_address, layout, lora, tmp_path):
    alone, spread = (
        tuning_job(tmp_path / name, "gemma3_text", lora=lora, micro_batch_tokens=200) for name in ("a", "b")
    )
    spread["cluster"] |= layout | {"workers": 2, "address": ray_address}
    assert_same_training(api.run(spread), api.run(alone), 1e-4)


@long_test
def test_compiled_blocks_give_the_same_losses(tuning_job, tmp_path, capfd):
    plain, compiled = (api.run(tuning_job(tmp_path / str(x), "qwen2", compile=x, lora={})) for x in (False, True))
    assert_same_training(compiled, plain, 1e-4)
    assert "goes on without" not in capfd.readouterr().err


def test_the_same_shape_is_pretrained_from_scratch_and_then_translates(toy_folder, tmp_path):
    job = small_job(toy_folder, tmp_path / "run")
    job["model"] = {"family": "llama", "decoder_layers": 2, "width": 32, "feed_forward": 40, "heads": 4, "kv_heads": 2}
    test = {"kind": "evaluate", "lines": 3, "languages": ["en", "de"]}
    pretraining, tuning = ({"kind": "train", "steps": 20, "tasks": {task: 1}} for task in ("lm", "translate"))
    job["stages"] = {"lm": pretraining, "text": test, "pairs": tuning, "scores": test, "out": {"kind": "export"}}
    run = api.run(job)
    losses = [row["loss"] for row in metrics(run) if row["stage"] == "lm"]
    assert losses[-1] < losses[0] - 0.5 and not saved_scores(run / "text") and len(saved_scores(run / "scores")) == 2
    assert json.loads((run / "out/hf/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    job["stages"] = {"main": {"kind": "train", "steps": 1, "tasks": {"denoise": 1}}}
    assert "not on 'denoise'" in refusal(
        "check", saved_as(tmp_path / "job.yaml", job | {"run_dir": str(tmp_path / "b")})
    )
