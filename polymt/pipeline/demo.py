"""The built-in job. Its corpus is dates, times, measures and countries, which Babel renders from Unicode CLDR."""

import datetime
import random
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from babel import Locale, dates, lists, units

from polymt.core.config.load import read_config
from polymt.core.console import print_table, say
from polymt.core.files import atomic_write, write_lines
from polymt.pipeline.evaluation.results import mean, saved_scores
from polymt.pipeline.folder import checked_config
from polymt.pipeline.run import run_config

LANGUAGES = ("en", "de", "fr", "ru", "ja")
PAIRS_WITH_ENGLISH = {"de": 8000, "fr": 4000, "ru": 2000, "ja": 1000}
MONOLINGUAL_LINES = 3000
HELD_OUT_LINES = {"valid": 100, "test": 200}

_COUNTRIES = "AR AU BR CA CN DE EG ES FI FR GR IN IT JP KE MX NO PL PT SE TR UA VN PE"
_UNITS = "length-kilometer length-meter mass-kilogram mass-gram volume-liter duration-hour duration-day duration-week"
_PERIODS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "month": 30 * 86400, "year": 365 * 86400}

_Phrase = Callable[..., str]  # takes `locale`


def _date(rng: random.Random) -> _Phrase:
    day = datetime.date(2000, 1, 1) + datetime.timedelta(rng.randrange(365 * 30))
    return partial(dates.format_date, day, rng.choice(["long", "full"]))


def _relative_time(rng: random.Random) -> _Phrase:
    period, count = rng.choice(list(_PERIODS)), rng.randint(2, 60) * rng.choice([-1, 1])
    delta = datetime.timedelta(seconds=count * _PERIODS[period])
    return partial(dates.format_timedelta, delta, granularity=period, threshold=100, add_direction=True)  # type: ignore[arg-type]


def _measures(rng: random.Random) -> _Phrase:
    amounts = [(rng.randint(1, 60), unit) for unit in rng.sample(_UNITS.split(), rng.randint(1, 2))]
    return lambda locale: lists.format_list([units.format_unit(*one, locale=locale) for one in amounts], locale=locale)


def _countries(rng: random.Random) -> _Phrase:
    codes = rng.sample(_COUNTRIES.split(), rng.randint(2, 3))
    return lambda locale: lists.format_list([locale.territories[code] for code in codes], locale=locale)


def _distinct_phrases(count: int) -> list[_Phrase]:
    rng, english = random.Random(0), Locale("en")
    by_text: dict[str, _Phrase] = {}
    while len(by_text) < count:
        phrase = rng.choice([_date, _relative_time, _measures, _countries])(rng)
        by_text[phrase(locale=english)] = phrase
    return rng.sample(list(by_text.values()), count)  # relative times run out early, and every file needs some


def write_demo_corpus(folder: Path) -> None:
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


def run_demo(folder: Path, overrides: Sequence[str]) -> None:
    text = folder / "generated"
    settings = read_config(Path(__file__).with_suffix(".yaml"), [f"run_dir={folder}", f"data.root={text}", *overrides])
    config = checked_config(settings)
    say(
        "This text is generated from Unicode CLDR: dates, times, measures and lists of countries. It is far easier "
        "than real language. Only English is paired with de, fr, ru and ja.\n"
    )
    if not text.exists():
        with atomic_write(text) as temporary:
            write_demo_corpus(temporary)
    run_config(config)

    rows = []
    for name in config.stages:
        scores = saved_scores(config.run_dir / name)
        if unpaired := [row for row in scores if row["kind"] != "supervised" and row["method"] == "direct"]:
            means = [mean(unpaired, key) for key in ("chrf", "copy_chrf", "off_target")]
            rows.append([name, unpaired[0]["kind"], str(len(unpaired)), *means])
    header = ["stage", "kind", "directions", "chrF++", "copy chrF++", "off-target %"]
    print_table("Directions without bitext, before and after back-translation", header, rows, text_columns=2)
    program = "polymt" if shutil.which("polymt") else shlex.join([sys.executable, "-m", "polymt"])
    command = f"{program} translate {shlex.quote(str(config.run_dir))} --to fr"
    print(f"\nTry it, from German to French:\n  echo 'Montag, 3. März 2025' | {command}")
