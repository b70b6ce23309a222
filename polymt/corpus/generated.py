"""The demo's corpus: dates, relative times, measures and lists of countries, rendered from Unicode CLDR by Babel."""

import datetime
import random
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from babel import Locale, dates, lists, units

from polymt.files import write_lines

LANGUAGES = ("en", "de", "fr", "ru", "ja")
PAIRS_WITH_ENGLISH = {"de": 8000, "fr": 4000, "ru": 2000, "ja": 1000}
MONOLINGUAL_LINES = 3000
HELD_OUT_LINES = {"valid": 100, "test": 200}

_COUNTRIES = "AR AU BR CA CN DE EG ES FI FR GR IN IT JP KE MX NO PL PT SE TR UA VN PE"
_UNITS = "length-kilometer length-meter mass-kilogram mass-gram volume-liter duration-hour duration-day duration-week"
_PERIODS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "month": 30 * 86400, "year": 365 * 86400}

Phrase = Callable[..., str]  # takes `locale`


def _date(rng: random.Random) -> Phrase:
    day = datetime.date(2000, 1, 1) + datetime.timedelta(rng.randrange(365 * 30))
    return partial(dates.format_date, day, rng.choice(["long", "full"]))


def _relative_time(rng: random.Random) -> Phrase:
    period, count = rng.choice(list(_PERIODS)), rng.randint(2, 60) * rng.choice([-1, 1])
    delta = datetime.timedelta(seconds=count * _PERIODS[period])
    return partial(dates.format_timedelta, delta, granularity=period, threshold=100, add_direction=True)  # type: ignore[arg-type]


def _measures(rng: random.Random) -> Phrase:
    amounts = [(rng.randint(1, 60), unit) for unit in rng.sample(_UNITS.split(), rng.randint(1, 2))]
    return lambda locale: lists.format_list([units.format_unit(*one, locale=locale) for one in amounts], locale=locale)


def _countries(rng: random.Random) -> Phrase:
    codes = rng.sample(_COUNTRIES.split(), rng.randint(2, 3))
    return lambda locale: lists.format_list([locale.territories[code] for code in codes], locale=locale)


def _distinct_phrases(count: int) -> list[Phrase]:
    rng, english = random.Random(0), Locale("en")
    by_text: dict[str, Phrase] = {}
    while len(by_text) < count:
        phrase = rng.choice([_date, _relative_time, _measures, _countries])(rng)
        by_text[phrase(locale=english)] = phrase
    return rng.sample(list(by_text.values()), count)  # relative times run out early, and every file needs some


def write_corpus(folder: Path) -> None:
    """No phrase is used twice, so the test lines are unseen, and no two languages but English are ever paired."""
    lines = sum(HELD_OUT_LINES.values()) + sum(PAIRS_WITH_ENGLISH.values()) + len(LANGUAGES) * MONOLINGUAL_LINES
    phrases = iter(_distinct_phrases(lines))

    def write(name: str, count: int, languages: tuple[str, ...]) -> None:
        chosen = list(islice(phrases, count))
        for language in languages:
            locale = Locale(language)
            write_lines(folder / f"{name}.{language}", (phrase(locale=locale) for phrase in chosen))

    for split, count in HELD_OUT_LINES.items():
        write(split, count, LANGUAGES)
    for language, count in PAIRS_WITH_ENGLISH.items():
        write(f"en-{language}", count, ("en", language))
    for language in LANGUAGES:
        write("mono", MONOLINGUAL_LINES, (language,))
