import csv
import json
import os
import shutil
from collections import Counter
from html.parser import HTMLParser
from statistics import fmean, stdev

import numpy as np
import pytest
import sacrebleu

from polymt.core.config.load import load_config
from polymt.core.errors import PolymtError
from polymt.pipeline.evaluate import evaluate_files
from polymt.pipeline.evaluation.compare import compare
from polymt.pipeline.evaluation.results import Results, saved_scores
from tests.support import examples_of, long_test, polymt


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data.strip())


def evaluated(run, folder, texts, **settings):
    for code, lines in texts.items():
        (folder / code).write_text("\n".join(lines))
    evaluate_files([run], [(code, folder / code) for code in texts], folder / "out", settings, {})
    return folder / "out"


def test_the_report_has_every_part_and_loads_nothing(trained_run):
    page = Page((trained_run / "after/report.html").read_text())
    wanted = ["chrF++", "Direct against pivot", "Which language came out", "bitext", "final", "translate *-de"]
    assert {
        *wanted,
        "without bitext (2)",
        "into en (2)",
    } <= set(page.texts)
    assert page.tags["polyline"] == 4
    assert page.attributes.isdisjoint({"src", "href"})
    assert Page((trained_run / "before/report.html").read_text()).tags["polyline"] == 2


def test_markup_and_right_to_left_text_stay_text(trained_run, tmp_path):
    texts = {"de": ['<script>alert("1")</script> <img src=x>'], "fr": ["الأطفال يلعبون </dd><b>"]}
    page = Page((evaluated(trained_run, tmp_path, texts) / "report.html").read_text())
    assert {*texts["de"], *texts["fr"]} <= set(page.texts)
    assert page.tags["script"] == 1 and not page.tags["img"] and "dir" in page.attributes


def test_overlap_is_flagged_and_spbleu_and_retrieval_are_given(trained_run, toy_data, tmp_path, capsys):
    corpus = toy_data.corpora[0]
    seen = dict(zip(corpus.languages, zip(*examples_of(corpus, toy_data.tokenizer)[:7], strict=True), strict=True))
    texts = {code: [*lines, *toy_data.test[0].lines(code)] for code, lines in seen.items()}
    out = evaluated(trained_run, tmp_path, texts, spbleu=str(toy_data.tokenizer.file))
    row = saved_scores(out)[0]
    assert row["overlap"] == 7 and saved_scores(trained_run / "after")[0]["overlap"] == 0
    assert "7 or more of its lines occur" in capsys.readouterr().out
    made = (out / "translations/test/de.to-en.txt").read_text().splitlines()
    made, wanted = ([" ".join(map(str, ids)) for ids in toy_data.tokenizer.encode(x)] for x in (made, texts["en"]))
    assert row["spbleu"] == pytest.approx(sacrebleu.corpus_bleu(made, [wanted], tokenize="none").score)
    assert row["chrf_interval"][0] <= row["chrf"] <= row["chrf_interval"][1]
    assert min(each["accuracy"] for each in json.loads((out / "retrieval.json").read_text())) > 50


def test_a_mean_says_when_it_lacks_directions():
    results = Results([{"off_target": share} for share in (None, 10, 20)])
    assert [results.shown(places, "off_target") for places in ([0], [1, 2], [0, 1, 2])] == ["", "15.0", "15.0 (of 2)"]


@long_test
@pytest.mark.skipif(not os.environ.get("POLYMT_TEST_COMET"), reason="set POLYMT_TEST_COMET to a checkpoint")
def test_comet_scores_each_direction(trained_run, toy_data, tmp_path):
    texts = {code: toy_data.test[0].lines(code)[:5] for code in ("en", "de")}
    first, second = saved_scores(evaluated(trained_run, tmp_path, texts, comet=os.environ["POLYMT_TEST_COMET"]))
    assert first["comet"] != second["comet"]


def chrf_without_bitext(printed):
    return next(
        r
        for r in csv.DictReader(printed.splitlines())
        if (r["directions"], r["metric"]) == ("without bitext (2)", "chrF++")
    )


def test_compare_gives_means_deviations_and_paired_significance(trained_run):
    before, after = trained_run / "before", trained_run / "after"
    means = [
        fmean(row["chrf"] for row in saved_scores(folder) if row["kind"] != "supervised" and row["method"] == "direct")
        for folder in (before, after)
    ]
    arguments = [before, f"same={before}", f"@last={trained_run}", f"both={before}", f"both={after}"]
    row = chrf_without_bitext(polymt("compare", *arguments, "--format", "csv").stdout)
    found = [float(row[key]) for key in ("before", "'@last", "both (mean of 2 seeds)", "both sd")]
    assert found == pytest.approx([*means, fmean(means), stdev(means)], abs=0.051)
    assert float(row["'@last p"]) < 0.05 < float(row["same p"]) == 1
    assert "a\\_b \\& c" in compare([f"a_b & c={after}"], "latex", False)
    assert "a\\|b" in compare([f"a|b={after}"], "markdown", True)


def test_compare_groups_seeds_and_refuses_other_references(trained_run, tmp_path):
    for seed in "12":
        shutil.copytree(trained_run / "after", tmp_path / seed / "after")
        config = (trained_run / "config.yaml").read_text().replace("seed: 1", f"seed: {seed}")
        (tmp_path / seed / "config.yaml").write_text(config)
    folders = [tmp_path / seed / "after" for seed in "12"]
    assert chrf_without_bitext(compare(list(map(str, folders)), "csv", False))[f"{folders[0]} sd"] == "0.00"
    rows = [row | {"references": "other"} for row in saved_scores(folders[1])]
    Results(rows, np.load(folders[1] / "resamples.npy")).save(folders[1])
    with pytest.raises(PolymtError, match="different text"):
        compare(list(map(str, folders)), "csv", False)


def test_compare_never_takes_one_run_or_two_systems_for_seeds(trained_run):
    with pytest.raises(PolymtError, match="given twice"):
        compare([str(trained_run), str(trained_run / "after")], "csv", False)
    with pytest.raises(PolymtError, match="would be called 'after'"):
        compare([f"after={trained_run / 'before'}", str(trained_run / "after")], "csv", False)


def test_a_run_without_its_shards_is_evaluated_with_its_overlap_unknown(trained_run, toy_data, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("*.tar"))
    texts = {code: toy_data.test[0].lines(code)[:3] for code in ("en", "de")}
    assert saved_scores(evaluated(run, tmp_path, texts))[0]["overlap"] is None


def test_compare_matches_sets_by_their_text_and_shows_copying_and_what_differs(trained_run, toy_data, tmp_path):
    texts = {code: toy_data.test[0].lines(code) for code in ("de", "fr")}
    for beam in (1, 2):
        (tmp_path / str(beam)).mkdir()
        evaluated(trained_run, tmp_path / str(beam), texts, search={"beam": beam})
    done = polymt("compare", trained_run, f"a={tmp_path}/1/out", f"b={tmp_path}/2/out", "--format", "csv")
    row = chrf_without_bitext(done.stdout)
    copies = [each["copy_chrf"] for each in saved_scores(tmp_path / "1/out") if each["method"] == "direct"]
    assert row["set"] == "cldr" and float(row["copying the source"]) == pytest.approx(fmean(copies), abs=0.051)
    done = polymt("compare", f"a={tmp_path}/1/out", f"b={tmp_path}/2/out")
    assert done.stderr.split()[-3:] == ["search.beam", "1", "2"]


def test_comets_checkpoint_stays_a_link(trained_run, tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "model.ckpt").symlink_to(tmp_path / "blob")
    config = load_config(trained_run / "config.yaml", [f"stages.after.comet={tmp_path}/model.ckpt"])
    assert config.stages["after"].comet == str(tmp_path / "model.ckpt")
