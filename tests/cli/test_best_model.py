"""Training hands over the best that it has, and its scores are honest."""

import shutil

import pytest
import torch

import polymt as api
from polymt.core.config.load import load_config
from polymt.core.files import write_lines
from polymt.data.loader.sampler import plan_mixture
from polymt.data.shards.manifest import PreparedData
from polymt.data.shards.synthetic import load_corpora
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import score
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.results import saved_scores
from tests.support import examples_of, polymt, refusal, saved_as, slow, small_job, weights

SHORT = ["stages.main.steps=6", "--minutes", "5"]


@pytest.fixture
def files(toy_recipe, tmp_path):
    def of(stem, codes, lines):
        for code in codes:
            write_lines(
                tmp_path / f"{stem}.{lines}.{code}", list(read_lines(toy_recipe.parent / f"{stem}.{code}"))[:lines]
            )
        return [f"{code}={tmp_path}/{stem}.{lines}.{code}" for code in codes]

    return of


def planned(*arguments, run, minutes=1):
    done = polymt("train", *arguments, "--out", run, "--minutes", minutes, "--dry-run")
    return load_config(run / "config.yaml"), done.stdout


def trained_on(run):
    data = PreparedData.load(run / "data")
    return {side for corpus in data.corpora for row in examples_of(corpus, data.tokenizer) for side in row}


def held_out(run, split, name):
    return [
        line
        for each in getattr(PreparedData.load(run / "data"), split)
        if each.name.startswith(name)
        for line in each.lines("en")
    ]


def test_the_run_translates_with_the_phrase_system_where_that_won(files, tmp_path):
    run, lines = tmp_path / "run", ["Germany and France", "in 3 days"]
    printed = polymt("train", *files("en-de", ("en", "de"), 500), *SHORT, "--out", run).stdout
    by_run, by_phrases, by_network = (
        api.Translator.load(run / each).translate(lines, "de") for each in ("", "phrases", "main")
    )
    assert by_run == by_phrases != by_network and "The network alone is" in printed
    assert all(row["system"].startswith("phrases") and row["chrf"] > 40 for row in saved_scores(run / "after"))


def test_training_that_does_harm_hands_over_the_model_that_it_began_with(files, trained_run, tmp_path):
    arguments = [
        *files("en-de", ("en", "de"), 500),
        *SHORT,
        "train.lr=0.05",
        "stages.before=null",
        "stages.after.lines=2",
    ]
    polymt("train", *arguments, "--init", trained_run, "--out", tmp_path / "run")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(trained_run))


def test_the_phrase_system_is_left_out_if_it_would_take_the_time(files, tmp_path):
    text = files("en-de", ("en", "de"), 8000)
    assert "phrases" not in planned(*text, run=tmp_path / "short", minutes=0.1)[0].stages
    assert "phrases" in planned(*text, run=tmp_path / "long", minutes=30)[0].stages


def test_it_says_what_becomes_of_monolingual_text(files, tmp_path):
    text = [*files("en-de", ("en", "de"), 8000), "--mono", *files("mono", ["de"], 100)]
    assert "none: it pays only after" in planned(*text, run=tmp_path / "run", minutes=0.2)[1]


def test_a_lines_split_does_not_depend_on_what_else_is_given(files, tmp_path):
    german = files("en-de", ("en", "de"), 1000)
    write_lines(tmp_path / "third", (line[::-1] for line in read_lines(tmp_path / "en-de.1000.de")))
    ways = {"two": german, "three": [*german, f"qaa={tmp_path}/third"], "part": files("en-de", ("de", "en"), 600)}
    for name, arguments in ways.items():
        planned(*arguments, run=tmp_path / name)
    for split in ("valid", "test"):
        two, three, part = (set(held_out(tmp_path / name, split, "de-en")) for name in ways)
        assert two == three > part


def test_a_new_language_is_trained_beside_the_old_ones_and_tested_on_unseen_lines(trained_run, toy_data, tmp_path):
    english = [
        *(en for _, en in examples_of(toy_data.corpora[0], toy_data.tokenizer)[::10]),
        *toy_data.test[0].lines("en"),
    ]
    write_lines(tmp_path / "en", english)
    write_lines(tmp_path / "nl", (line[::-1] for line in english))
    config, _ = planned(f"en={tmp_path}/en", f"nl={tmp_path}/nl", "--init", trained_run, run=tmp_path / "run")
    assert config.train.lr >= 0.003 and {"en-de", "fr-en", "nl-en"} <= set(config.stages["main"].directions)
    assert {"de-en", "en-fr"} <= set(config.stages["before"].directions)
    tested = held_out(tmp_path / "run", "test", "en-nl")
    assert len(tested) >= 10 and trained_on(trained_run).isdisjoint(tested)


@slow
@pytest.mark.parametrize("has_its_data", [True, False])
def test_the_old_directions_survive_a_new_language(has_its_data, files, trained_run, toy_data, tmp_path):
    start = trained_run if has_its_data else shutil.copytree(find_model(trained_run).folder, tmp_path / "model")
    arguments = [
        *files("en-ru", ("en", "ru"), 1000),
        "stages.main.steps=200",
        "train.batch_tokens=512",
        "--minutes",
        "2",
    ]
    printed = polymt("train", *arguments, "--init", start, "--out", tmp_path / "run").stdout
    assert "en-de, old" in printed and ("own translations" in printed) != has_its_data
    english, german = (toy_data.test[0].lines(code) for code in ("en", "de"))
    before, after = (
        score(api.Translator.load(each).translate(english, "de", source="en"), [german], "de").chrf
        for each in (start, tmp_path / "run")
    )
    assert after > before - 10


def test_every_line_of_a_named_test_set_is_scored_and_none_is_trained_on(files, tmp_path):
    text, test = files("en-de", ("en", "de"), 1000), files("en-de", ("en", "de"), 300)
    named = [part for each in test for part in ("--test", each)]
    as_override = f"data.test=[{{files: {{en: {test[0][3:]}, de: {test[1][3:]}}}}}]"
    for at, arguments in enumerate([[as_override], named]):
        config, _ = planned(*text, *arguments, run=(run := tmp_path / str(at)), minutes=0.1)
        assert config.stages["after"].lines is None and len(lines := held_out(run, "test", "")) == 300
        assert trained_on(run).isdisjoint(lines)


def test_lora_learns_a_new_languages_tag(files, trained_run, tmp_path):
    recipe = {"corpora": [{"files": dict(each.split("=") for each in files("en-ru", ("en", "ru"), 200))}]}
    job = {"run_dir": tmp_path / "run", "data": recipe, "model": {"init": str(trained_run)}, "train": {"lora": {}}}
    run = api.run(job | {"stages": {"main": {"kind": "train", "steps": 3, "batch_tokens": 200}}})
    before, after = (weights(each)["embedding.weight"] for each in (run / "initial.model", run))
    tag = find_model(run).tokenizer.tags["ru"]
    assert not torch.equal(before[tag], after[tag])


def test_data_with_its_tags_elsewhere_is_refused(trained_run, toy_recipe, tmp_path):
    polymt("prepare", toy_recipe, tmp_path / "data", "tokenizer.target_tag=decoder")
    job = small_job(tmp_path / "data", tmp_path / "run") | {"model": {"init": str(trained_run)}}
    assert "another target_tag" in refusal("run", saved_as(tmp_path / "job.yaml", job))


def test_long_synthetic_pairs_are_counted(trained_run):
    corpora = load_corpora(trained_run / "synthetic")
    stage = load_config(trained_run / "config.yaml").stages["final"]
    streams = plan_mixture(stage, corpora, ["de", "en", "fr"], longest=8)
    assert all(0 < stream.too_long < stream.corpus.examples for stream in streams)


def test_one_line_gives_no_significance(trained_run, untrained_run, tmp_path):
    for code, line in (("en", "Germany and France"), ("de", "Deutschland und Frankreich")):
        write_lines(tmp_path / code, [line])
    for name, model in (("good", trained_run), ("bad", untrained_run)):
        polymt("evaluate", model, "--test", f"en={tmp_path}/en", f"de={tmp_path}/de", "--out", tmp_path / name)
    done = polymt("compare", tmp_path / "good", tmp_path / "bad")
    assert "0.001" not in done.stdout and "no interval and no p" in done.stderr


def test_unrelated_models_have_no_mean(toy_folder, tmp_path):
    runs = [api.run(small_job(toy_folder, tmp_path / str(seed), seed=seed)) for seed in (1, 2)]
    assert "share too little" in refusal("average", *runs, "--out", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


@slow
def test_a_language_that_fine_tuning_has_wiped_out_is_refused(files, trained_run, tmp_path):
    text = {"files": dict(each.split("=") for each in files("en-ru", ("en", "ru"), 1000))}
    job = {
        "run_dir": tmp_path / "run",
        "data": {"corpora": [text], "valid": {"holdout": 40}},
        "model": {"init": str(trained_run)},
    }
    main = {"kind": "train", "steps": 150, "batch_tokens": 512, "lr": 0.01, "directions": ["en-ru"]}
    assert "forgotten how to write de" in refusal("translate", api.run(job | {"stages": {"main": main}}), "--to", "de")
