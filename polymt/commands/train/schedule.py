"""Dividing the time among training, validation, back-translation and the tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polymt.commands.train import rules
from polymt.commands.train.survey import Survey
from polymt.config.languages import Direction
from polymt.corpus.manifest import HeldOutSet

BEFORE, MAIN, AFTER = "before", "main", "after"
PHRASES, PHRASES_SCORES = "phrases", "phrases-scores"
# What a token costs, in tokens of training.
_COST_OF_LOSS, _COST_OF_GREEDY, _COST_OF_BEAM = 0.5, 1.0, 2.2
_SHARE_FOR_TESTS, _SHARE_FOR_VALIDATION, _SHARE_FOR_BACK_TRANSLATION = 0.15, 0.05, 0.15
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS, _FEWEST_TEST_LINES = 3, 12, 20
_FEWEST_STEPS = 10


@dataclass(frozen=True)
class Schedule:
    tokens: int  # of training, in all stages
    epochs: float  # that they amount to
    is_short_of_time: bool
    valid_metric: str
    validations: int
    test_lines: int | None
    synthetic_lines: int
    cost_of_ending: float  # of the last validation and test, in tokens of training


def lines_of(sets: Sequence[HeldOutSet], directions: Sequence[Direction]) -> list[int]:
    """Of each set, once for each of its directions."""
    sizes = [(set(each.languages), len(each.lines(each.languages[0]))) for each in sets]
    return [size for languages, size in sizes for direction in directions if languages.issuperset(direction)]


def divide_time(
    affordable: float,  # the time, in tokens of training
    text: Survey,
    epoch_tokens: int,
    line_tokens: float,
    valid_lines: int,
    test_lines: Sequence[int],
    has_init: bool,
) -> Schedule:
    cost_of_test_line = _COST_OF_BEAM * line_tokens * (1 + has_init)
    most_lines = max(int(_SHARE_FOR_TESTS * affordable / cost_of_test_line / len(test_lines)), _FEWEST_TEST_LINES)
    cost_of_tests = cost_of_test_line * sum(min(lines, most_lines) for lines in test_lines)

    # A small model's translations go on improving long after its loss has turned, so they decide where time allows.
    for_validation, of_loss = _SHARE_FOR_VALIDATION * affordable, _COST_OF_LOSS * line_tokens * valid_lines
    of_both = of_loss + _COST_OF_GREEDY * line_tokens * valid_lines
    is_scored = not has_init and for_validation >= _MOST_VALIDATIONS / 2 * of_both
    metric, cost = ("chrf", of_both) if is_scored else ("loss", of_loss)
    useful = min(affordable / epoch_tokens, _MOST_VALIDATIONS)  # within one epoch, nothing is learnt by heart
    validations = max(int(min(for_validation / cost, useful)), _FEWEST_VALIDATIONS)
    left = max(affordable - cost_of_tests - validations * cost, 1)

    synthetic_lines, wanted = 0, rules.most_epochs(epoch_tokens, has_init) * epoch_tokens
    if rules.should_back_translate(text, left / epoch_tokens, has_init):
        most_tokens = _SHARE_FOR_BACK_TRANSLATION * left / _COST_OF_GREEDY
        synthetic_lines = int(min(text.monolingual_tokens / text.tokens_per_line, most_tokens / line_tokens)) + 1
        left -= _COST_OF_GREEDY * synthetic_lines * line_tokens + validations * cost
        wanted *= 2
    tokens = max(int(min(left, wanted)), 1)
    lines = most_lines if most_lines < max(test_lines) else None
    ending = cost + cost_of_tests / (1 + has_init)
    return Schedule(tokens, tokens / epoch_tokens, left < wanted, metric, validations, lines, synthetic_lines, ending)


def training_stages(schedule: Schedule, settings: dict[str, Any], batch_tokens: int) -> dict[str, Any]:
    """`settings` are each train stage's own."""
    steps = max(schedule.tokens // (2 if schedule.synthetic_lines else 1) // batch_tokens, _FEWEST_STEPS)
    every = -(-steps // schedule.validations)
    stage = {"kind": "train", "tokens": steps * batch_tokens, "checkpoint_every": every} | settings
    if not schedule.synthetic_lines:
        return {MAIN: stage}
    synthetic = {"kind": "backtranslate", "lines": schedule.synthetic_lines, "corpora": ["mono.*"]}
    synthetic |= {key: settings[key] for key in settings.keys() & {"directions"}}
    return {MAIN: stage, "synthetic": synthetic, "mixed": stage | {"tasks": {"translate": 1}}}
