from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.errors import PolymtError
from polymt.core.files import fingerprint
from polymt.data.batch import NO_LABEL, Batch, BatchPartitioner
from polymt.data.loader.windows import Windows, local_feed
from polymt.data.text.pieces import EOS
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from tests.support import checked, small_job


def plan_of(data, model=None, seed=1, **stage):
    config = checked(small_job(data.folder, "unused", seed=seed, model=model or {}, stages={"main": stage}))
    return train_job("main", config.stages["main"], StageStart(config, data, data.corpora)).plan


def rows_of(batches):
    batch = Batch.concatenate(batches)
    rows = zip(batch.source.tolist(), batch.decoder_input.tolist(), batch.labels.tolist(), strict=True)
    return sorted(row for row in rows if row[2] != [NO_LABEL])


@pytest.fixture(scope="module")
def first_window(toy_data):
    return [step.micro_batches[0] for step in Windows(plan_of(toy_data), BatchPartitioner()).steps(0, 0).after(0)]


@pytest.mark.parametrize(("temperature", "max_length"), [(1, 48), (3, 48), (3, 9)])
def test_the_tokens_really_drawn_follow_task_weights_and_temperature(toy_data, temperature, max_length):
    plan = plan_of(toy_data, {"max_length": max_length}, temperature=temperature, batch_tokens=1000)
    steps = list(islice(local_feed(plan, BatchPartitioner(), 0, 0), 3 * plan.window_steps))
    drawn = sum(step.group_tokens for step in steps)
    assert drawn.sum() / len(steps) == pytest.approx(1000, rel=0.08 if max_length < 10 else 0.01)

    for task, weight in (("translate", 0.7), ("denoise", 0.3)):
        own = [stream for stream in plan.streams if stream.task == task]
        sizes = np.array([stream.tokens for stream in own]) ** (1 / temperature)
        for target in {stream.target for stream in own}:
            shares = weight * sizes[[stream.target == target for stream in own]] / sizes.sum()
            found = drawn[plan.groups.index((task, target))] / drawn.sum()
            assert found == pytest.approx(shares.sum(), abs=0.005 * len(shares))
    assert max(batch.sizes().max() for step in steps for batch in step.micro_batches) <= max_length


def test_a_streams_size_is_its_real_token_count(toy_data):
    (stream,) = plan_of(toy_data, tasks={"translate": 1}, directions=["en-fr"]).streams
    lines = (toy_data.folder.parent / "text/en-fr.fr").read_text().splitlines()[:1500]
    assert stream.tokens == pytest.approx(sum(len(ids) + 1 for ids in toy_data.tokenizer.encode(lines)), rel=0.03)


def test_the_masked_share_in_real_batches_is_the_configs(toy_data):
    batch = (
        Windows(plan_of(toy_data, tasks={"denoise": 1}, noise={"mask": 0.25}), BatchPartitioner()).steps(0, 0).examples
    )
    starts_word = toy_data.tokenizer.starts_word
    kept = starts_word[batch.source.tokens].sum() / starts_word[batch.decoder_input.tokens].sum()
    assert 1 - kept == pytest.approx(0.25, abs=0.01)


def test_the_tag_opens_the_source_and_is_forced_in_the_decoder(toy_data, first_window):
    for source, decoder_input, labels in rows_of(first_window[:5]):
        assert source[0] in toy_data.tokenizer.tags.values() and source[-1] == EOS
        assert decoder_input[:2] == [EOS, source[0]]
        assert labels == [NO_LABEL, *decoder_input[2:], EOS]


@given(st.integers(1, 70), st.integers(5, 500), st.integers(1, 8), st.integers(0, 99))
def test_any_split_of_a_step_has_its_examples_once_and_equally_many_micro_batches(
    first_window, ranks, size, at_least, step
):
    whole = first_window[step]
    parts = [
        next(own.after(0)) for own in BatchPartitioner(ranks, size, at_least).steps(whole, [np.arange(len(whole))], 7)
    ]
    assert len({len(part.micro_batches) for part in parts}) == 1
    assert rows_of([batch for part in parts for batch in part.micro_batches]) == rows_of([first_window[step]])
    assert max(batch.sizes().sum() for part in parts for batch in part.micro_batches) <= size + 48


def test_seeking_equals_reading_on_and_the_seed_matters(toy_data):
    plan = plan_of(toy_data, batch_tokens=30_000)

    def digest(plan, first, count):
        return [
            fingerprint(rows_of(s.micro_batches)) for s in islice(local_feed(plan, BatchPartitioner(), 0, first), count)
        ]

    assert digest(plan, 0, 12)[7:] == digest(plan, 7, 5)
    assert digest(plan, 0, 1) != digest(plan_of(toy_data, seed=2, batch_tokens=30_000), 0, 1)
    assert digest(plan, 10**9, 1)


def test_a_stage_narrows_its_data(toy_data):
    def labels(**stage):
        return Counter((stream.task, stream.label) for stream in plan_of(toy_data, **stage).streams)

    assert labels(languages=["DE", "en"], directions=["*-de"]) == Counter(
        [("translate", "en-de"), ("denoise", "de"), ("denoise", "en")]
    )
    assert labels(corpora=["en-fr"], tasks={"denoise": 1}) == Counter([("denoise", "en"), ("denoise", "fr")])
    with pytest.raises(PolymtError, match="no data for the task 'translate'"):
        labels(directions=["de-fr"])
