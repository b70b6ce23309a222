"""Values far outside the usual give one clear error, or work."""

import json
import resource
import shutil

import pytest
import torch

from polymt.core.config.load import load_config, load_site
from polymt.models.io.find import find_model
from polymt.models.io.tensors import write_tensors
from tests.support import polymt, refusal, saved_as, small_job

HUGE = "9" * 30


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"model.width={HUGE}", "model.width"),
        ("model={preset: large, width: 32768, feed_forward: 262144, encoder_layers: 24}", "Choose a smaller model"),
        ("cluster.threads=100000", "cluster.threads"),
        ("cluster.workers=10000", "memory for at most"),
        (f"train.batch_tokens={HUGE}", "batch_tokens"),
        (f"stages.main.steps={HUGE}", "steps"),
        (f"seed={'9' * 5000}", "not valid YAML"),
        ("seed=2024-31-12", "seed: Input should be a valid integer"),
        ("run_dir=~nobody-at-all/run", "no user with that home"),
        ("data=~nobody-at-all/data", "no user with that home"),
    ],
    ids=lambda value: value[:20],
)
def test_an_extreme_setting_is_refused(toy_folder, tmp_path, override, message):
    assert message in refusal("run", saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "run")), override)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"tokenizer.vocab_size={HUGE}"], "vocab_size"),
        ([f"corpora.0.lines=1-{HUGE}"], "not a range of lines"),
        (["corpora.0.lines=1-999999999999"], "has 8,000"),
        (["corpora.0.files.en=~nobody-at-all/a"], "no user with that home"),
        (["--workers", HUGE], "workers"),
    ],
)
def test_an_extreme_recipe_is_refused(toy_recipe, tmp_path, arguments, message):
    assert message in refusal("prepare", toy_recipe, tmp_path, *arguments)


def test_what_looks_like_a_date_is_text(tmp_path):
    (tmp_path / "job.yaml").write_text("run_dir: 2024-31-12\ndata: d\nstages: {2024-01-01: {kind: train, steps: 1}}")
    config = load_config(tmp_path / "job.yaml")
    assert (config.run_dir.name, *config.stages) == ("2024-31-12", "2024-01-01")


def test_a_sites_values_stay_text(tmp_path):
    (tmp_path / "site.yaml").write_text("nodes: 2\naccount: 007\nenv: {A: 1.10, B: 007, C: true, D: 0x1F, E: 1e3}")
    site = load_site(tmp_path / "site.yaml")
    assert (site.nodes, site.account, *site.env.values()) == (2, "007", "1.10", "007", "true", "0x1F", "1e3")


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize(
    "options",
    [
        "--length-penalty 100",
        "--length-penalty -100",
        "--sample --temperature 1e-300",
        "--sample --temperature 1e300",
        "--mbr 2 --temperature 1e-300",
        f"--sample --top-k {10**14} --top-p 1e-300",
    ],
)
def test_an_extreme_search_translates(trained_run, options):
    done = polymt("translate", trained_run, "--to", "de", "--jsonl", *options.split(), stdin=b"May 3, 2020\n")
    found = strict_json(done.stdout)
    assert found["translation"] and found["score"] is not None


@pytest.mark.parametrize("value", ["1e9", "nan", "-inf"])
def test_a_length_penalty_beyond_use_is_refused(trained_run, value):
    assert "length_penalty" in refusal("translate", trained_run, "--to", "de", f"--length-penalty={value}")


def test_jsonl_is_valid_for_a_model_with_broken_weights(trained_run, tmp_path):
    saved = find_model(trained_run)
    (tmp_path / "model").mkdir()
    names = [name for names in saved.weights.names_by_file().values() for name in names]
    files = write_tensors(tmp_path / "model/weights", {name: saved.weights(name) * torch.nan for name in names})
    type(saved)(tmp_path / "model", saved.config, saved.history, files).save_metadata(saved.tokenizer.folder)
    done = polymt("translate", tmp_path / "model", "--to", "de", "--n-best", 2, stdin=b"May\n\n")
    assert [strict_json(line)["score"] for line in done.stdout.splitlines()] == [None, 0]


@pytest.mark.parametrize("format_", ["hf", "ctranslate2"])
def test_an_export_without_room_gives_one_error_and_leaves_nothing(trained_run, tmp_path, format_):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "too large" in refusal("export", trained_run, tmp_path / "out", "--format", format_, preexec_fn=limit)
    assert not list(tmp_path.iterdir())


def test_check_estimates_the_time_and_warns_of_what_is_far_too_large(toy_recipe, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(toy_recipe, tmp_path / "run"))
    done = polymt("check", config)
    assert "of training on 1 of this machine's cores" in done.stdout and "far too large" not in done.stderr
    said = polymt("check", config, "data.tokenizer.vocab_size=32000", "model.width=1024").stderr
    assert "a vocabulary of 32,000 is far too large" in said and "parameters is far too large" in said


def test_translate_and_evaluate_read_what_a_recipe_reads(trained_run, toy_data, tmp_path):
    english, german = (toy_data.test[0].lines(code)[:6] for code in ("en", "de"))
    expected = polymt("translate", trained_run, "--to", "en", stdin="\n".join(german).encode()).stdout
    table = "".join(f"{de}\t{en}\n" for de, en in zip(["de", *german], ["en", "", *english[1:]], strict=True))
    (tmp_path / "a.tsv").write_text(table, "utf-16")
    reading = ["--encoding", "utf-16"]
    assert (
        polymt("translate", trained_run, tmp_path / "a.tsv", "--from", "de", "--to", "en", *reading).stdout == expected
    )
    assert "--from" in refusal("translate", trained_run, tmp_path / "a.tsv", "--to", "en")
    marked = "".join(f"<seg id='1'>{line}</seg>\n" for line in german).encode()
    assert "--format seg" in refusal("translate", trained_run, "--to", "en", stdin=marked)
    assert polymt("translate", trained_run, "--to", "en", "--format", "seg", stdin=marked).stdout == expected

    done = polymt("evaluate", trained_run, "--test", "de=a.tsv", "en=a.tsv", "--out", "a", *reading, cwd=tmp_path)
    row = json.loads((tmp_path / "a/scores.json").read_text())[0]
    made = shutil.copy(tmp_path / "a/translations/test/de.to-en.txt", tmp_path / "made")
    (tmp_path / "a.tsv").write_text(table)
    alone = json.loads(
        polymt("score", made, "a.tsv", "--lang", "en", "--source", "de=a.tsv", "--json", cwd=tmp_path).stdout
    )
    assert "leaves 5 to 5 of 6" in done.stderr and "copy chrF++" in done.stdout
    for key in ("lines", "bleu", "chrf", "copy_bleu", "copy_chrf"):
        assert row[key] == pytest.approx(alone[key])
