import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.config.stages import TrainStage
from polymt.data.loader.sampler import plan_mixture, unimax_shares


def mixture(data, **settings):
    stage = TrainStage(kind="train", steps=8, batch_tokens=2000, **settings)
    return {stream.label: stream for stream in plan_mixture(stage, data.corpora, data.tokenizer.languages, 99)}


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=9), st.floats(0.01, 1), st.floats(0.5, 8))
def test_unimax_is_as_even_as_its_limit_on_epochs_allows(sizes, fill, epochs):
    budget = fill * epochs * sum(sizes)
    amounts = [share * budget for share in unimax_shares(dict(enumerate(sizes)), budget, epochs).values()]
    assert sum(amounts) == pytest.approx(budget)
    assert amounts == pytest.approx([min(max(amounts), epochs * size) for size in sizes])


def test_unimax_caps_the_small_language_and_evens_out_the_others(toy_data):
    streams = mixture(toy_data, tasks={"denoise": 1}, unimax=1)
    assert streams["fr"].share * 16_000 == pytest.approx(streams["fr"].tokens)
    assert streams["de"].share == pytest.approx(streams["en"].share)


def test_a_weight_multiplies_a_corpus_within_its_task_and_zero_removes_it(toy_data):
    tasks = {"translate": 3, "denoise": 1}
    plain, weighted = mixture(toy_data, tasks=tasks), mixture(toy_data, tasks=tasks, weights={"*-fr": 4, "de": 0})
    gain = {label: weighted[label].share / plain[label].share for label in ("en-fr", "en-de")}
    assert gain["en-fr"] == pytest.approx(4 * gain["en-de"])
    assert sum(stream.share for stream in weighted.values() if stream.task == "translate") == pytest.approx(0.75)
    assert "de" not in [stream.corpus.name for stream in weighted.values()]
