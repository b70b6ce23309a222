import json
import shutil
from collections import Counter

import numpy as np
import pytest

import polymt as api
from polymt.core.config.stages import BacktranslateStage, TrainStage
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.loader.sampler import plan_mixture
from polymt.data.shards.manifest import CorpusReader, fingerprint_of
from polymt.data.shards.synthetic import load_corpora
from polymt.data.text.identify import off_target_percent
from polymt.data.text.pieces import EOS
from polymt.inference.teacher import Teacher
from polymt.models.io.find import find_model
from polymt.models.io.saved import History
from polymt.pipeline.stages.backtranslate import (
    back_translate,
    flaw_of,
    foreign_ids,
    one_sentence_each,
    plan_chunks,
    route,
    with_noise,
)
from tests.support import examples_of, metrics, small_job


def stage(**settings):
    return BacktranslateStage(kind="backtranslate", search={"sample": True, "top_k": 5}, **settings)


def test_synthetic_pairs_have_a_real_target_and_a_source_in_the_other_language(trained_run, toy_data):
    made = load_corpora(trained_run / "synthetic")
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
    assert [route("de", "fr", history, "cs", named) for named in (False, True)] == [["fr"], ["cs", "fr"]]


def test_passes_over_a_document_take_each_of_its_sentences_once():
    taken = one_sentence_each(Ragged.of([[7, 8, EOS, 9, EOS, 10]] * 3), np.arange(5, 8))
    assert sorted(taken.tolist()) == [[7, 8], [9], [10]]


def test_lines_are_divided_among_target_languages_by_temperature(toy_data):
    lines = Counter()
    for chunk in plan_chunks(stage(lines=900, corpora=["en", "de", "fr"]), toy_data.corpora, ["de", "en", "fr"]):
        lines[chunk.target] += chunk.stop - chunk.start
    roots = {corpus.name: corpus.examples**0.5 for corpus in toy_data.corpora if corpus.kind == "monolingual"}
    assert lines == pytest.approx({code: 900 * root / sum(roots.values()) for code, root in roots.items()}, abs=1)


def test_a_restart_redoes_no_chunk_and_samples_the_same(trained_run, toy_data, tmp_path):
    def run(folder, parallel_map):
        teacher = Teacher(find_model(trained_run), toy_data.tokenizer, 46, "cpu")
        back_translate(stage(lines=200), folder / "bt", teacher, toy_data.corpora, 1, parallel_map)
        return fingerprint_of(load_corpora(folder / "bt"))

    def failing_once(function, chunks):
        for chunk in chunks:
            yield function(chunk)
            done.append(chunk.name)
            if len(done) == 2:
                raise InterruptedError

    done = []
    with pytest.raises(InterruptedError):
        run(tmp_path / "broken", failing_once)
    assert run(tmp_path / "broken", failing_once) == run(tmp_path / "whole", map)
    assert len(done) == len(set(done)) > 2


@pytest.mark.parametrize(
    ("made", "language", "flaw"),
    [
        ("Zwei Hunde laufen über eine grüne Wiese.", "de", None),
        ("Two dogs run across a green field!", "de", "copied"),
        ("Zwei Hunde und Hunde und Hunde und Hunde.", "de", "looping"),
        ("Hunde.", "de", "length"),
        ("Deux chiens courent dans un champ vert.", "de", "off_target"),
        ("Deux chiens courent dans un champ vert.", "qaa", None),
        ("两只狗跑过绿色的田野。", "zh", None),
    ],
)
def test_flaws_are_named(made, language, flaw):
    assert flaw_of(made, "Two dogs run across a green field.", language, ["en", "de", "fr", "zh"]) == flaw


def test_words_with_vowel_marks_are_whole_words_when_copies_are_sought():
    assert flaw_of("भारत की राजधानी दिल्ली है", "दिल्ली ही भारताची राजधानी आहे", "qaa", []) is None


def test_noise_deletes_blanks_and_moves_words_at_its_rates():
    noised = with_noise(Ragged.of([[*range(10, 50)]] * 2000 + [[10]] * 200), np.ones(50, bool), 4, generator(1))
    assert noised.lengths.min() == 1
    assert [noised.lengths[:2000].mean() / 40, np.sum(noised.tokens == 4) / 80_200] == pytest.approx(
        [0.9, 0.1], abs=0.005
    )
    steps = np.concatenate([np.diff([token for token in row if token != 4]) for row in noised.tolist()[:2000]])
    assert steps.min() == -3


def test_each_round_replaces_the_last_at_the_set_share(trained_run, toy_data, tmp_path):
    stages = {
        "made": {"kind": "backtranslate", "lines": 150, "rounds": 2, "tag": True, "noise": True, "search": {"beam": 1}},
        "main": {"kind": "train", "steps": 2, "synthetic_share": 0.25, "weights": {"made": 2}},
    }
    job = small_job(toy_data.folder, tmp_path) | {"stages": stages, "model": {"init": str(trained_run)}}
    run = api.run(job)
    assert list(dict.fromkeys(row["stage"] for row in metrics(run))) == ["main", "main-2"]
    first, second = (load_corpora(run / name) for name in ("made", "made-2"))
    assert fingerprint_of(first) != fingerprint_of(second)
    shares = [row["share"] for row in json.loads((run / "main-2/mixture.json").read_text()) if row["corpus"] == "made"]
    assert (len(shares), sum(shares)) == (len(second), pytest.approx(0.25))
    sources = CorpusReader(second[0], ()).read(0, second[0].examples)[0]
    assert set(sources.tokens[sources.starts]) == {toy_data.tokenizer.synthetic_tag}
    assert toy_data.tokenizer.mask in sources.tokens
    api.run(run / "config.yaml")


def test_by_default_synthetic_text_gets_most_of_the_tokens_but_is_not_repeated_for_it(trained_run, toy_data):
    made = load_corpora(trained_run / "synthetic")

    def synthetic_streams(tokens, **settings):
        training = TrainStage(kind="train", steps=1, batch_tokens=tokens, **settings)
        streams = plan_mixture(training, [*toy_data.corpora, *made], toy_data.tokenizer.languages, 99)
        return [stream for stream in streams if stream.corpus in made]

    def share(tokens, **settings):
        return sum(stream.share for stream in synthetic_streams(tokens, **settings))

    epoch, plain = sum(stream.tokens for stream in synthetic_streams(1)), share(1, synthetic_share=None)
    assert plain < 0.6
    assert [share(epoch), share(round(2 * epoch / 0.65)), share(100 * epoch)] == pytest.approx([0.7, 0.65, plain], 1e-3)


def test_a_language_without_bitext_is_written_in_its_own_pieces_and_bad_output_fails_the_stage(toy_data, tmp_path):
    made = {
        "kind": "backtranslate",
        "lines": 100,
        "directions": ["fr-en"],
        "corpora": ["en"],
        "search": {"sample": True},
    }
    job = small_job(toy_data.folder, tmp_path, stages={"main": {"corpora": ["en-de", "fr"], "steps": 40}, "made": made})
    with pytest.raises(api.PolymtError, match=r"only \d+ lines were usable; dropped"):
        api.run(job, ["stages.made.search.temperature=5"])
    shutil.rmtree(tmp_path / "made")
    (corpus,) = load_corpora(api.run(job, ["stages.made.filter=false"]) / "made")
    assert corpus.sources.keys() == {"fr"} and corpus.report["dropped"].keys() <= {"cut_off"}
    foreign = set(foreign_ids("fr", toy_data.corpora, len(toy_data.tokenizer)))
    french, english = toy_data.tokenizer.encode(["janvier", "January"])
    assert np.isin(CorpusReader(corpus, ()).read(0, corpus.examples)[0].tokens, list(foreign)).mean() < 0.05
    assert foreign.isdisjoint(french) and not foreign.isdisjoint(english)
