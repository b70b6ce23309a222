from collections import Counter

import pytest

from polymt.backtranslate.plan import plan_chunks, route
from polymt.backtranslate.stage import back_translate, synthetic_corpora
from polymt.config.schema import BacktranslateStage
from polymt.corpus.manifest import fingerprint_of
from polymt.model.find import find_model
from polymt.model.store import History
from polymt.text.identify import off_target_percent
from tests.support import examples_of


def stage(**settings):
    return BacktranslateStage(kind="backtranslate", search={"sample": True, "top_k": 5}, **settings)


def test_synthetic_pairs_have_a_real_target_and_a_source_in_the_other_language(trained_run, toy_data):
    made = synthetic_corpora(trained_run / "synthetic")
    assert {corpus.languages[0]: list(corpus.sources) for corpus in made} == {"de": ["fr"], "fr": ["de"]}
    assert sum(corpus.report["read"] for corpus in made) == 4500
    real = {text for corpus in toy_data.corpora for row in examples_of(corpus, toy_data.tokenizer) for text in row}
    for corpus in made:
        sources, targets, _ = zip(*examples_of(corpus, toy_data.tokenizer), strict=True)
        assert set(targets) <= real
        assert off_target_percent(sources, next(iter(corpus.sources)), among=["en", "de", "fr"]) < 15


def test_directions_without_bitext_go_through_the_pivot():
    history = History().plus([("de", "en"), ("en", "de"), ("en", "fr")], [("de", "fr")])
    assert history.best_pivot() == "en"
    assert route("de", "fr", history, "en") == ["en", "fr"]
    assert route("de", "en", history, "en") == ["en"]


def test_lines_are_divided_among_target_languages_by_temperature(toy_data):
    lines = Counter()
    for chunk in plan_chunks(stage(lines=900, corpora=["en", "de", "fr"]), toy_data.corpora, ["de", "en", "fr"]):
        lines[chunk.target] += chunk.stop - chunk.start
    roots = {corpus.name: corpus.examples**0.5 for corpus in toy_data.corpora if corpus.kind == "monolingual"}
    assert lines == pytest.approx({code: 900 * root / sum(roots.values()) for code, root in roots.items()}, abs=1)


def test_a_restart_redoes_no_chunk_and_samples_the_same(trained_run, toy_data, tmp_path):
    def run(folder, task_map):
        back_translate(stage(lines=200), folder / "bt", find_model(trained_run), toy_data.corpora, 1, "cpu", task_map)
        return fingerprint_of(synthetic_corpora(folder / "bt"))

    def failing_once(function, tasks):
        for task in tasks:
            yield function(task)
            done.append(task.chunk.name)
            if len(done) == 2:
                raise InterruptedError

    done = []
    with pytest.raises(InterruptedError):
        run(tmp_path / "broken", failing_once)
    assert run(tmp_path / "broken", failing_once) == run(tmp_path / "whole", map)
    assert len(done) == len(set(done)) > 2
