import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.seeds import generator
from polymt.data.text.metrics import sacrebleu_metric
from polymt.pipeline.evaluation import bootstrap

LINE = st.lists(st.sampled_from(["a", "dog", "runs", "b.", "über"]), max_size=9).map(" ".join)


@pytest.mark.parametrize("name", bootstrap.METRICS)
@given(st.lists(st.tuples(LINE, LINE), min_size=1, max_size=5))
def test_the_formulas_equal_sacrebleus(name, pairs):
    lines, references = zip(*pairs, strict=True)
    metric = sacrebleu_metric(name, "de", references)
    sums = bootstrap.line_statistics(metric, lines).sum(0, keepdims=True)
    assert bootstrap.FORMULAS[name](sums)[0] == pytest.approx(metric.corpus_score(lines, None).score, abs=1e-9)


def test_the_interval_is_as_wide_as_sacrebleus():
    references = [" ".join(map(str, row)) for row in generator(1).integers(50, size=(200, 12))]
    lines = [line[: 5 + number % 30] + " 7 7 7" for number, line in enumerate(references)]
    metric = sacrebleu_metric("bleu", "de", references)
    scores = bootstrap.resampled("bleu", bootstrap.line_statistics(metric, lines))
    assert bootstrap.half_width(scores) == pytest.approx(
        metric.corpus_score(lines, None, n_bootstrap=1000)._ci, rel=0.15
    )


def test_p_values_follow_the_normal_distribution_where_the_differences_do():
    noise = generator(1).normal(size=20_000)
    found = [bootstrap.p_value(gap, gap + noise) for gap in (0, 1, -1.96)]
    assert found == pytest.approx([1, 0.317, 0.05], abs=0.01)
    assert bootstrap.p_value(0, np.zeros(9)) == 1
