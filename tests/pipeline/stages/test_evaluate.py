import json
from statistics import fmean

import pytest

from polymt import Translator
from tests.support import polymt, refusal


def scores(folder):
    return {
        (row["source"], row["target"], row["method"]): row for row in json.loads((folder / "scores.json").read_text())
    }


def test_the_toy_task_is_learnt_and_back_translation_teaches_the_unpaired_directions(trained_run):
    def chrf(stage, kind):
        return fmean(
            r["chrf"] for r in scores(trained_run / stage).values() if (r["kind"], r["method"]) == (kind, "direct")
        )

    assert chrf("after", "supervised") > 85
    assert chrf("after", "synthetic") > max(80, chrf("before", "zero-shot"))


def test_kinds_come_from_training_and_only_unpaired_directions_get_a_pivot(trained_run):
    for stage, kind in (("before", "zero-shot"), ("after", "synthetic")):
        kinds = {key: row["kind"] for key, row in scores(trained_run / stage).items()}
        assert kinds == {
            **{(*pair, "direct"): "supervised" for other in ("de", "fr") for pair in (("en", other), (other, "en"))},
            **{(*pair, method): kind for pair in (("de", "fr"), ("fr", "de")) for method in ("direct", "pivot")},
        }


def test_the_pivots_translation_really_passes_through_english(trained_run, toy_data):
    translator = Translator.load(trained_run / "bitext")
    expected = translator.translate(translator.translate(toy_data.test[0].lines("de"), to="en"), to="fr")
    assert (trained_run / "before/translations/cldr/de.to-fr.via-en.txt").read_text().splitlines() == expected


def test_the_commands_agree_with_the_stage_and_never_overwrite(trained_run, toy_data, tmp_path):
    files = [f"{code}={toy_data.test[0].path(code)}" for code in ("de", "fr")]
    table = polymt("evaluate", trained_run, "--test", *files, "--out", tmp_path).stdout
    found, expected = scores(tmp_path), scores(trained_run / "after")
    assert len(found) == 4
    assert all(row == expected[key] | {"test": "test"} for key, row in found.items())
    assert f"{found['de', 'fr', 'pivot']['chrf']:.1f}" in table

    translation = tmp_path / "translations/test/de.to-fr.txt"
    alone = json.loads(polymt("score", translation, toy_data.test[0].path("fr"), "--lang", "fr", "--json").stdout)
    assert alone["bleu"] == pytest.approx(found["de", "fr", "direct"]["bleu"])
    assert "beam was 4 and is now 1" in refusal(
        "evaluate", trained_run, "--test", *files, "--out", tmp_path, "--beam", 1
    )
