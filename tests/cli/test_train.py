"""`polymt train`."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.config.load import load_config
from polymt.core.files import write_lines
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines
from polymt.pipeline.autoconfig import rules
from polymt.pipeline.autoconfig.schedule import Sizes, divide_time, training_stages
from polymt.pipeline.autoconfig.survey import Survey
from tests.support import examples_of, metrics, polymt, refusal

SHORT = ["stages.main.steps=6", "stages.main.checkpoint_every=3", "stages.after.lines=4", "--minutes", "5"]


@pytest.fixture
def text(toy_recipe):
    return lambda name, count=500: list(read_lines(toy_recipe.parent / name))[:count]


@pytest.fixture
def files(text, tmp_path):
    for code in ("en", "de"):
        write_lines(tmp_path / f"a.{code}", text(f"en-de.{code}"))
    return [f"en={tmp_path / 'a.en'}", f"de={tmp_path / 'a.de'}"]


def planned(*arguments, run):
    polymt("train", *arguments, "--out", run, "--minutes", "1", "--dry-run")
    return load_config(run / "config.yaml")


def test_two_files_become_a_model_and_an_ordinary_config(files, tmp_path):
    run = tmp_path / "run"
    done = polymt("train", *files, *SHORT, "--out", run)
    assert "Chosen for 500 pairs" in done.stdout and "copying the source" in done.stdout
    assert polymt("translate", run / "phrases", "--to", "de", stdin=b"Germany\n").stdout == "Deutschland\n"
    assert polymt("translate", run, "--to", "de", stdin=b"May\n").stdout.count("\n") == 1

    data = PreparedData.load(run / "data")
    trained = {side for pair in examples_of(data.corpora[0], data.tokenizer) for side in pair}
    valid, test = (set(sets[0].lines("en")) for sets in (data.valid, data.test))
    assert (
        min(len(valid), len(test)) > 10 and len(valid | test) < 60 and not valid & test and not trained & (valid | test)
    )

    assert "main: already finished" in polymt("train", *files, *SHORT, "--out", run).stderr
    assert "other arguments (minutes)" in refusal("train", *files, "--minutes", "2", "--out", run)
    polymt("run", run / "config.yaml", f"run_dir={tmp_path / 'again'}")
    assert metrics(tmp_path / "again") == metrics(run)


def test_training_ends_with_a_validated_model_when_the_time_is_up(files, tmp_path):
    arguments = [
        *files,
        "stages.main.steps=100000",
        "stages.main.rivals=[]",
        "stages.after.lines=2",
        "--minutes",
        "0.01",
    ]
    done = polymt("train", *arguments, "--out", tmp_path / "run")
    assert "the time is up" in done.stderr and "of no use for de-en, en-de. The data is too small" in done.stdout
    assert metrics(tmp_path / "run", "valid_loss") and (tmp_path / "run/after/scores.json").exists()


def test_a_starting_model_is_scored_before_and_after(files, trained_run, tmp_path):
    arguments = [*files, *SHORT, "stages.before.lines=4", "--init", trained_run, "--lora", "--out", tmp_path / "run"]
    table = polymt("train", *arguments).stdout.rpartition("on the test lines")[2]
    assert "before" in table and "of no use" not in table
    assert load_config(tmp_path / "run/config.yaml").train.lora.rank == 16


def test_a_table_gives_its_languages_and_may_have_gaps(text, tmp_path):
    rows = [[n, en, de, ""] for n, (en, de) in enumerate(zip(text("en-de.en"), text("en-de.de"), strict=True))]
    rows += [[0, en, "", fr] for en, fr in zip(text("en-fr.en", 200), text("en-fr.fr", 200), strict=True)]
    with (tmp_path / "Phrases.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["My phrases"], [], ["id", "English", "German", "fr"], *rows])
    config = planned(tmp_path / "Phrases.CSV", run=tmp_path / "run")
    assert sorted(each.languages for each in config.data.sets["corpora"]) == [["de", "en"], ["en", "fr"]]


def test_a_memory_gives_its_languages(text, tmp_path):
    unit = '<tu><tuv xml:lang="EN-US"><seg>{}</seg></tuv><tuv xml:lang="de-DE"><seg>{}</seg></tuv></tu>'
    body = "".join(unit.format(*pair) for pair in zip(text("en-de.en"), text("en-de.de"), strict=True))
    (tmp_path / "a.tmx").write_text(f"<tmx><body>{body.replace('&', '&amp;')}</body></tmx>")
    assert planned(tmp_path / "a.tmx", run=tmp_path / "run").data.languages == ["de", "en"]


def test_beside_much_bitext_the_network_back_translates_if_there_is_time(toy_recipe, text, tmp_path):
    write_lines(tmp_path / "more.de", text("mono.de"))
    for code in ("en", "de"):
        write_lines(tmp_path / code, 2 * text(f"en-de.{code}", 6000))
    files, run = [f"{code}={tmp_path / code}" for code in ("en", "de")], tmp_path / "run"
    polymt("train", *files, "--mono", f"de={tmp_path / 'more.de'}", "--out", run, "--dry-run", "--minutes", "300")
    assert list(load_config(run / "config.yaml").stages) == [
        "phrases",
        "main",
        "synthetic",
        "mixed",
        "after",
    ]
    polymt("check", run / "config.yaml")


def test_bad_arguments_are_named_and_a_corrected_command_goes_on(files, tmp_path):
    out = ["--out", tmp_path / "run"]
    write_lines(tmp_path / "short.de", ["Mai"])
    assert "no translation beside it" in refusal("train", files[0], *out)
    assert "is not a file" in refusal("train", files[0], "de=nowhere", *out)
    assert "Name its language" in refusal("train", tmp_path / "a.en", *out)
    assert "--init" in refusal("train", *files, "--lora", *out)
    assert "--minutes" in refusal("train", *files, "--minutes", "nan", *out)
    assert "short.de" in refusal("train", files[0], f"de={tmp_path / 'short.de'}", *out)
    assert "unknown key" in refusal("train", *files, "train.lrr=1", *out)
    assert "did not make it" in refusal("train", *files, "--out", tmp_path)
    assert planned(*files, "train.lr=0.001", run=tmp_path / "run").stages["main"].lr == 0.001
    assert json.loads((tmp_path / "run/train.json").read_text())["format"] == 1


@given(st.floats(2, 9), st.floats(5, 12), st.booleans(), st.sampled_from(["scratch", "new", "known"]))
def test_the_budget_is_within_the_time_and_what_the_text_can_use(digits_of_pairs, digits_of_time, has_mono, start):
    pairs, affordable = int(10**digits_of_pairs), 10**digits_of_time
    survey = Survey({}, {("de", "en"): pairs}, 15, 30 * pairs, 1e6 * has_mono, 80)
    schedule = divide_time(affordable, survey, Sizes(30 * pairs, 15, [100, 100], [100, 100], {}), start, None)
    stages = training_stages(schedule, {}, rules.batch_tokens(schedule.tokens, 0))
    tokens = sum(stage.get("tokens", 0) for stage in stages.values())
    assert 0 < tokens < affordable and schedule.epochs <= 200
    assert not schedule.is_short_of_time or tokens > affordable / 2
