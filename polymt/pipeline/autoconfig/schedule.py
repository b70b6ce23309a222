"""Dividing the time among training, validation, back-translation and the tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polymt.core.config.languages import Direction
from polymt.data.shards.manifest import HeldOutSet
from polymt.pipeline.autoconfig import rules
from polymt.pipeline.autoconfig.survey import DICTIONARY, Survey
from polymt.pipeline.stages import rivals
from polymt.pipeline.stages.rivals import COST_OF_BEAM

BEFORE, MAIN, AFTER = "before", "main", "after"
PHRASES = "phrases"
# What a token costs, in tokens of training.
_COST_OF_LOSS, _COST_OF_GREEDY, _COST_OF_RERANKING = 0.5, 1.0, 2.8
_SHARE_FOR_TESTS, _SHARE_FOR_VALIDATION, _SHARE_FOR_BACK_TRANSLATION = 0.15, 0.05, 0.15
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS, _FEWEST_TEST_LINES = 3, 12, 20
_MOST_TEST_LINES, _MOST_TESTED = 500, 12_000
_FEWEST_STEPS = 10
_MARGIN_FOR_ENDING = 0.3  # of its cost, which is only estimated
_SHARE_FOR_LESSONS, _LEAST_EPOCHS_FOR_LESSONS, _EPOCHS_OF_LESSONS = 0.2, 3, 30


class Lessons(NamedTuple):
    """The lines that the phrase system translates for the network to learn from."""

    backward: int = 0  # in all
    forward: int = 0  # in each of these directions, whose target has too little text to back-translate:
    directions: Sequence[Direction] = ()

    @property
    def lines(self) -> int:
        return self.backward + self.forward * len(self.directions)


@dataclass(frozen=True)
class Schedule:
    tokens: int  # of training, in all stages
    epochs: float  # that they amount to
    is_short_of_time: bool
    valid_metric: str
    validations: int
    test_lines: int | None
    synthetic_lines: int
    cost_of_ending: float  # of the last validation and test, with a margin, in tokens of training
    tries_phrases: bool
    lessons: Lessons = field(default_factory=Lessons)
    lesson_tokens: float = 0


@dataclass(frozen=True)
class Sizes:
    epoch_tokens: int
    line_tokens: float
    valid_lines: Sequence[int]  # as `lines_of` gives them
    test_lines: Sequence[int]
    unpaired: Mapping[Direction, int]  # lines that can be back-translated for each direction
    is_test_named: bool = False


class Phrases(NamedTuple):
    """What the phrase system costs, in tokens of training."""

    to_make: float
    per_token: float  # that it translates
    per_token_taught: float  # by its quick search
    most_share: float  # of the time, beyond which it is left out


def lines_of(sets: Sequence[HeldOutSet], directions: Sequence[Direction]) -> list[int]:
    """Of each set, once for each of its directions."""
    sizes = [(set(held_out.languages), len(held_out.lines(held_out.languages[0]))) for held_out in sets]
    return [size for languages, size in sizes for direction in directions if languages.issuperset(direction)]


def _tests(affordable: float, sizes: Sizes, cost_of_line: float) -> tuple[int | None, float]:
    """The most lines of a test set, and what one test costs."""
    lines = sizes.test_lines or [0]
    most = min(
        int(_SHARE_FOR_TESTS * affordable / cost_of_line / len(lines)), _MOST_TEST_LINES, _MOST_TESTED // len(lines)
    )
    most = max(lines) if sizes.is_test_named else max(most, _FEWEST_TEST_LINES)
    return most if most < max(lines) else None, cost_of_line * sum(min(count, most) for count in lines)


def _lessons(affordable_lines: float, unpaired: Mapping[Direction, int]) -> Lessons:
    each = int(min(affordable_lines / len(unpaired), max(unpaired.values())))
    forward = [(source, to) for (source, to), lines in unpaired.items() if 4 * lines < min(each, unpaired[to, source])]
    return Lessons(sum(min(each, lines) for lines in unpaired.values()), each, forward)


def divide_time(
    affordable: float, text: Survey, sizes: Sizes, start: rules.KindOfStart, phrases: Phrases | None
) -> Schedule:
    """`affordable` is the time, in tokens of training."""
    epoch_tokens, line_tokens, valid_lines = sizes.epoch_tokens, sizes.line_tokens, sum(sizes.valid_lines)
    has_init, by_network = start != "scratch", COST_OF_BEAM * sizes.line_tokens
    rival_lines = rivals.SHARE_FOR_TRIALS * affordable / (3 * by_network * max(len(sizes.valid_lines), 1))
    compared = sum(
        min(count, max(min(rival_lines, rivals.MOST_LINES), rivals.FEWEST_LINES)) for count in sizes.valid_lines
    )
    by_phrases = phrases.per_token * line_tokens if phrases else 0
    least_tested = sum(count if sizes.is_test_named else min(count, _FEWEST_TEST_LINES) for count in sizes.test_lines)
    if phrases and phrases.to_make + by_phrases * (compared + least_tested) > phrases.most_share * affordable:
        phrases, by_phrases = None, 0
    by_either = max(by_network, by_phrases + _COST_OF_RERANKING * line_tokens) if phrases else by_network
    test_lines, cost_of_tests = _tests(affordable, sizes, by_either + by_network * has_init)
    cost_of_rivals = compared * (by_phrases + by_network * (bool(phrases or start == "known") + (start == "known")))
    cost_of_rivals += compared * by_either * bool(phrases)

    # A small model's translations go on improving long after its loss has turned, so they decide where time allows.
    for_validation, of_loss = _SHARE_FOR_VALIDATION * affordable, _COST_OF_LOSS * line_tokens * valid_lines
    of_both = of_loss + _COST_OF_GREEDY * line_tokens * valid_lines
    is_scored = start != "known" and for_validation >= _MOST_VALIDATIONS / 2 * of_both
    metric, cost = ("chrf", of_both) if is_scored else ("loss", of_loss)
    useful = min(affordable / epoch_tokens, _MOST_VALIDATIONS)  # within one epoch, nothing is learnt by heart
    validations = max(int(min(for_validation / cost, useful)), _FEWEST_VALIDATIONS)
    left = affordable - cost_of_tests - validations * cost - cost_of_rivals - (phrases.to_make if phrases else 0)
    ending = cost + cost_of_rivals + cost_of_tests * by_either / (by_either + by_network * has_init)
    left = max(left - _MARGIN_FOR_ENDING * ending, 1)

    synthetic_lines, wanted = 0, rules.most_epochs(epoch_tokens, start) * epoch_tokens
    lessons = Lessons()
    if phrases and start == "scratch" and rules.is_little(text):
        if left >= _LEAST_EPOCHS_FOR_LESSONS * epoch_tokens:
            lessons = _lessons(_SHARE_FOR_LESSONS * left / (phrases.per_token_taught * line_tokens), sizes.unpaired)
        left -= phrases.per_token_taught * lessons.lines * line_tokens
        wanted += _EPOCHS_OF_LESSONS * lessons.lines * line_tokens
    elif rules.should_back_translate(text, left / epoch_tokens, has_init):
        most_tokens = _SHARE_FOR_BACK_TRANSLATION * left / _COST_OF_GREEDY
        synthetic_lines = int(min(text.monolingual_tokens / text.tokens_per_line, most_tokens / line_tokens)) + 1
        left -= _COST_OF_GREEDY * synthetic_lines * line_tokens + validations * cost + cost_of_rivals
        wanted *= 2
    tokens = max(int(min(left, wanted)), 1)
    return Schedule(
        tokens,
        tokens / epoch_tokens,
        left < wanted,
        metric,
        validations,
        test_lines,
        synthetic_lines,
        (1 + _MARGIN_FOR_ENDING) * ending,
        bool(phrases),
        lessons,
        lessons.lines * line_tokens,
    )


def lesson_stages(lessons: Lessons, directions: Sequence[Direction], corpora: Sequence[str]) -> dict[str, Any]:
    """The phrase system neither loops nor strays into another language, so nothing is filtered."""
    sentences = [name for name in corpora if not name.startswith(f"{DICTIONARY}.")]
    common = {"filter": False} | ({"corpora": sentences} if len(sentences) < len(corpora) else {})
    backward = {"kind": "backtranslate", "lines": lessons.backward, "directions": list(map("-".join, directions))}
    forward = {"kind": "distill", "lines": lessons.forward, "directions": list(map("-".join, lessons.directions))}
    stages = {"backward": backward | common} if lessons.backward else {}
    return stages | ({"forward": forward | {"search": {"beam": 1}} | common} if lessons.directions else {})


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
