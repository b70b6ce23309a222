from hypothesis import given
from hypothesis import strategies as st

from polymt.data.loader.sampler import divide_within
from polymt.data.shards.manifest import CorpusReader


@given(st.lists(st.integers(0, 9000), min_size=3, max_size=3, unique=True).map(sorted))
def test_a_range_is_the_same_however_it_is_read(toy_data, bounds):
    start, middle, stop = bounds

    def read(a, b):
        return CorpusReader(toy_data.corpora[1], (7,)).read(a, b)[1].tolist()

    assert read(start, middle) + read(middle, stop) == read(start, stop)


def test_each_epoch_has_every_example_in_a_new_order(toy_data):
    corpus = toy_data.corpora[0]
    first, second = (
        CorpusReader(corpus, ()).read(n * corpus.examples, (n + 1) * corpus.examples)[0].tolist() for n in (0, 1)
    )
    assert first != second
    assert sorted(first) == sorted(second)
    assert len(set(map(tuple, first))) == corpus.examples


@given(st.integers(1, 5000), st.lists(st.integers(1, 2000), min_size=1, max_size=6), st.floats(0.5, 20))
def test_a_budget_is_divided_exactly_and_within_what_there_is(total, sizes, temperature):
    counts = divide_within(total, dict(enumerate(sizes)), temperature)
    assert sum(counts.values()) == min(total, sum(sizes))
    assert all(0 <= counts[key] <= size for key, size in enumerate(sizes))
