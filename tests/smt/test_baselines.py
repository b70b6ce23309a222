"""Statistical and rule-based translation, and the n-gram model."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import polymt as api
from polymt.pipeline.evaluation.results import saved_scores
from polymt.smt.tokens import detokenized, tokens_of
from tests.support import ROOT, polymt, refusal, saved_as, small_job


@given(
    st.lists(st.sampled_from(["T-Shirt", "(a),", "„b“", "3.5", "l'eau", "日本語。", "x日y", "!?"]), max_size=5).map(
        " ".join
    )
)
def test_tokens_join_to_their_text(text):
    assert detokenized(tokens_of(text)) == text


@pytest.fixture(scope="module")
def baselines(toy_folder, tmp_path_factory):
    stages = {}
    for method in ("ngram", "words", "phrases"):
        stages |= {method: {"kind": "baseline", "method": method}, f"{method}-scores": {"kind": "evaluate"}}
    return api.run({"run_dir": tmp_path_factory.mktemp("baselines"), "data": toy_folder, "stages": stages})


def test_phrases_beat_words_and_other_directions_go_through_the_pivot(baselines):
    words, phrases = (
        {(row["source"], row["target"]): row for row in saved_scores(baselines / f"{name}-scores")}
        for name in ("words", "phrases")
    )
    assert (
        phrases["en", "de"]["bleu"] > max(words["en", "de"]["bleu"], 70)
        and words["en", "de"]["chrf"] > words["en", "de"]["copy_chrf"]
    )
    assert phrases["de", "fr"]["chrf"] > 70 and phrases["de", "fr"]["kind"] == "zero-shot"
    assert "phrases-scores" in polymt("compare", baselines / "words-scores", baselines / "phrases-scores").stdout


def test_a_baseline_is_a_model(baselines, tmp_path):
    done = polymt(
        "translate", baselines, "--from", "en", "--to", "de", stdin="<b>March</b> 3, 2021 🎉\n\nZork\n".encode()
    )
    assert done.stdout == "3. <b>März</b> 2021 🎉\n\nZork\n"
    assert "own search" in refusal("translate", baselines, "--to", "de", "--sample")
    assert "cannot translate" in refusal("translate", baselines / "ngram", "--to", "de")
    assert "cannot be exported" in refusal("export", baselines, tmp_path / "out")
    assert "needs a neural model" in refusal("average", baselines, baselines, "--out", tmp_path / "out")
    assert all(
        0.2 < row["bits_per_character"] < 2
        for row in json.loads((baselines / "ngram-scores/perplexity.json").read_text())
    )


def test_a_baseline_between_train_stages_leaves_their_weights_alone(toy_folder, tmp_path):
    more = {"more": {"kind": "train", "steps": 1}}
    stages = {"words": {"kind": "baseline", "method": "words"}, "scores": {"kind": "evaluate", "lines": 3}} | more
    first, second = (
        api.run(small_job(toy_folder, tmp_path / name, stages=own)) for name, own in (("a", stages), ("b", more))
    )
    assert api.Translator.load(first).rate(["May"], ["Mai"], "de") == api.Translator.load(second).rate(
        ["May"], ["Mai"], "de"
    )


HAVE = """
source: en
target: de
classes:
  relative: [sister, brother]
  thing: [house, car]
dictionary: {I: ich, a: "", no: kein, ice cream: Eis, ice: Frost}
rules:
  - {word: [have, has], left: thing, say: enthält}
  - {word: [have, has], right: relative, say: habe}
  - {word: [have, has], say: besitze}
"""


def test_rules_give_have_three_translations(toy_folder, tmp_path):
    (tmp_path / "rules.yaml").write_text(HAVE)
    job = {
        "run_dir": str(tmp_path / "run"),
        "data": str(toy_folder),
        "stages": {"mine": {"kind": "baseline", "method": "rules", "rules": "rules.yaml"}},
    }
    translator = api.Translator.load(api.run(config := saved_as(tmp_path / "job.yaml", job)))
    lines = ["I have a car.", "I have a sister.", "The house has no Ice Cream!"]
    assert translator.translate(lines, "de") == ["Ich besitze car.", "Ich habe sister.", "The house enthält kein Eis!"]
    (tmp_path / "rules.yaml").write_text(HAVE.replace("Eis", "Speiseeis"))
    assert "another file of rules" in refusal("run", config)
    (tmp_path / "rules.yaml").write_text(HAVE.replace("right:", "rigth:"))
    assert "rules.yaml:10" in refusal("check", config)
    polymt("run", config, f"stages.mine.rules={ROOT}/configs/rules/en-de.yaml", f"run_dir={tmp_path}/shipped")


def test_alignments_are_written_in_the_usual_form(tmp_path):
    (tmp_path / "en").write_text("a red house\na red car\na blue house\n\nred\nhouse\n" * 9)
    (tmp_path / "fr").write_text("une maison rouge\nune voiture rouge\nune maison bleue\n\nrouge\nmaison\n" * 9)
    lines = polymt("align", f"en={tmp_path}/en", f"fr={tmp_path}/fr").stdout.split("\n")
    assert (lines[0], lines[3], lines[4], len(lines)) == ("0-0 1-2 2-1", "", "0-0", 55)
    (tmp_path / "en").write_text("red\n" + "red " * 1001)
    (tmp_path / "fr").write_text("rouge\nrouge")
    assert "en:2" in refusal("align", f"en={tmp_path}/en", f"fr={tmp_path}/fr")
