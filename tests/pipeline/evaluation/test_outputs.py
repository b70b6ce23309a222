"""Scoring another system's files, and only some directions."""

import pytest

from polymt.pipeline.evaluation.results import saved_scores
from tests.support import polymt, refusal


@pytest.fixture
def files(toy_data):
    return [f"{code}={toy_data.test[0].path(code)}" for code in ("en", "de")]


def test_another_systems_file_scores_as_the_models_own_and_compares_with_it(trained_run, files, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    polymt("evaluate", trained_run, "--test", *files, "--directions", "en-*", "--beam", 1, "--out", ours)
    (row,) = saved_scores(ours)
    made = (ours / "translations/test/en.to-de.txt").read_text()
    (tmp_path / "saved.txt").write_bytes(made.replace("\n", "\r\n").encode("utf-8-sig"))
    polymt("evaluate", "--output", f"en-de={tmp_path}/saved.txt", "--test", *files, "--out", theirs)
    (other,) = saved_scores(theirs)
    keys = "source", "target", "bleu", "chrf", "bleu_interval", "references", "sources"
    assert [other[key] for key in keys] == [row[key] for key in keys]
    assert "theirs" in polymt("compare", ours, theirs).stdout
    assert "another evaluation" in refusal(
        "evaluate", "--output", f"en-de={tmp_path}/saved.txt", "--test", *files, "--out", ours
    )
    assert "another evaluation" in refusal("evaluate", trained_run, "--test", *files, "--out", theirs)


def test_a_file_that_does_not_fit_is_refused(files, tmp_path):
    (tmp_path / "short").write_text("Mai\n")
    rest = "--test", *files, "--out", tmp_path / "out"
    assert "short" in refusal("evaluate", "--output", f"en-de={tmp_path}/short", *rest)
    assert "no direction" in refusal("evaluate", "--output", f"en-fr={tmp_path}/short", *rest)
    assert "takes no MODEL" in refusal("evaluate", "run", "--output", f"en-de={tmp_path}/short", *rest)
    assert "name a MODEL" in refusal("evaluate", "--test", files[0], "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
