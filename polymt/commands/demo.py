"""The built-in job, which needs no network."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from polymt.config.load import read_config
from polymt.console import print_table, say
from polymt.corpus.generated import write_corpus
from polymt.evaluate.table import mean, saved_scores
from polymt.files import written_aside
from polymt.pipeline.folder import checked_config
from polymt.pipeline.run import run_config


def run_demo(folder: Path, overrides: Sequence[str]) -> None:
    text = folder / "generated"
    settings = read_config(Path(__file__).with_suffix(".yaml"), [f"run_dir={folder}", f"data.root={text}", *overrides])
    config = checked_config(settings)
    say(
        "This text is generated from Unicode CLDR: dates, times, measures and lists of countries. It is far easier "
        "than real language. Only English is paired with de, fr, ru and ja.\n"
    )
    if not text.exists():
        with written_aside(text) as aside:
            write_corpus(aside)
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
