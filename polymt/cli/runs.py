"""Commands that take a config, a recipe or a run folder."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polymt.core.console import say
from polymt.core.registry import MULTIMODAL

if TYPE_CHECKING:
    from polymt.core.config.schema import Config

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of any entry.")]
Only = Annotated[str | None, typer.Option(metavar="STAGE", help="Run this stage alone; `data` only prepares.")]


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to continue.")
        raise


def _config(path: Path, overrides: list[str] | None) -> "Config":
    from polymt.core.config.load import read_config
    from polymt.pipeline.folder import checked_config

    return checked_config(read_config(path, overrides or ()))


def train(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="LANG=FILE...",
            help="Files that are aligned by line, or one TMX file or table. KEY=VALUE overrides a choice.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder, or its URL.")],
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="A model to start from, or its hub name.")] = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="The time that it all may take.")] = None,
    valid: Annotated[list[str] | None, typer.Option(metavar="LANG=FILE", help="Your own validation set.")] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="LANG=FILE", help="Your own test set.")] = None,
    dictionary: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A table of words and their translations.")
    ] = None,
    mono: Annotated[list[str] | None, typer.Option(metavar="LANG=FILE", help="Text without translations.")] = None,
    lora: Annotated[bool, typer.Option("--lora", help="With --init, train only small adapters.")] = False,
    context: Annotated[
        int, typer.Option(min=0, max=3, metavar="N", help="Train with the N sentences before each.")
    ] = 0,
    documents: Annotated[
        str | None,
        typer.Option(metavar="FILE|COLUMN", help="Each line's document, for --context [default: blank lines]."),
    ] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Of the files.")] = "utf-8",
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda")] = "auto",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Prepare and write the config, and stop.")] = False,
) -> None:
    """Train on your own files, with settings that suit them."""
    began = time.time()
    from polymt.pipeline.autoconfig.command import Wishes, train

    with _resumable():
        train(
            Wishes(
                files,
                valid or [],
                test or [],
                dictionary or [],
                mono or [],
                init,
                minutes,
                lora,
                encoding,
                device,
                context,
                documents,
            ),
            out,
            dry_run,
            began,
        )


def demo(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[DIR] [KEY=VALUE]...", help="The run folder [default: runs/demo].")
    ] = None,
) -> None:
    """Run the whole job on a generated corpus, offline."""
    from polymt.pipeline.demo import run_demo

    overrides = arguments or []
    names_folder = overrides and "=" not in overrides[0].partition("/")[0]
    with _resumable():
        run_demo(Path(overrides.pop(0) if names_folder else "runs/demo"), overrides)


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Copy the example configs, recipes and site files.

    Existing files are left alone.
    """
    examples = Path(__file__).parent.parent / "examples"
    for example in sorted(examples.glob("*/**/*.yaml")):
        copy = folder / example.relative_to(examples)
        print(f"{'kept ' if copy.exists() else 'wrote'} {copy}")
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(example, copy)


def check(
    config: Path,
    overrides: Overrides = None,
    examples: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="Show N examples of each task.")] = 0,
) -> None:
    """Show a config's mixture, size, memory and time."""
    checked = _config(config, overrides)
    from polymt.pipeline.check import check

    check(checked)
    if examples:
        from polymt.pipeline.check import print_examples

        print_examples(checked, examples)


def fetch(config: Path, overrides: Overrides = None) -> None:
    """Download what a config needs, for offline nodes."""
    from polymt.core.config.recipe import Recipe
    from polymt.data.download import fetch

    checked = _config(config, overrides)
    with _resumable():
        modalities = set[str]()
        if isinstance(checked.data, Recipe):
            fetch(checked.data.every_set, checked.data.checksums)
            modalities = {text_set.modality for text_set in checked.data.sets["corpora"] if text_set.modality}
        if checked.model.init or checked.teachers:
            from polymt.convert.from_transformers import named_model
            from polymt.pipeline.initial import models_to_download, starting_model

            starting_model(checked)
            for name in models_to_download(checked):
                named_model(name)
        if modalities:
            MULTIMODAL["fetch_encoders"](modalities, checked.model)
        for checkpoint in {getattr(stage, "comet", None) for stage in checked.stages.values()} - {None}:
            from polymt.pipeline.evaluation.comet import checkpoint_of, fetch_tokenizer

            fetch_tokenizer(checkpoint_of(str(checkpoint)))
    say("Everything that the config needs is here.")


def prepare(
    recipe: Path,
    out: Annotated[str, typer.Argument(help="A folder, or an object store's URL.")],
    overrides: Overrides = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Above 1, chunks are shared among Ray workers.")] = 1,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="For the entries that name none.")] = None,
) -> None:
    """Make a tokenizer and shards for several runs to share."""
    from polymt.core.config.load import load_recipe
    from polymt.pipeline.run import prepare_folder

    with _resumable():
        checked = load_recipe(recipe, overrides or (), encoding)
        if checked.tokenizer.adapt:
            from polymt.convert.from_transformers import named_model

            checked = checked.adapting(named_model(checked.tokenizer.adapt).folder)
        prepare_folder(checked, out, workers)


def run(config: Path, overrides: Overrides = None, only: Only = None) -> None:
    """Prepare the data if needed, then run or resume the stages."""
    checked = _config(config, overrides)
    from polymt.pipeline.run import run_config

    with _resumable():
        run_config(checked, only)


def submit(
    config: Path,
    site: Annotated[Path, typer.Option(metavar="FILE", help="A site file, as in slurm/.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write and show the scripts, and queue nothing.")] = False,
) -> None:
    """The same as `run`, as a chain of SLURM jobs."""
    checked = _config(config, overrides)
    from polymt.pipeline.submit import submit

    submit(checked, site, dry_run)


def sweep(
    config: Path,
    grid: Annotated[list[str], typer.Argument(metavar="KEY=VALUE,VALUE...", help="Every combination is a trial.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the trials' runs, the table and the plot.")],
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Trials at a time, on Ray.")] = 1,
    stop_early: Annotated[bool, typer.Option("--stop-early", help="End trials that fall behind the median.")] = False,
    site: Annotated[Path | None, typer.Option(metavar="FILE", help="Queue the trials as a SLURM array.")] = None,
) -> None:
    """Try a grid of settings, and rank them on validation."""
    from polymt.pipeline.folder import exclusive
    from polymt.pipeline.submit import refuse_queued, submit_sweep
    from polymt.pipeline.sweep import plan_sweep, run_sweep
    from polymt.pipeline.sweep_report import report_sweep

    with _resumable(), exclusive(out):
        refuse_queued(out)
        planned = plan_sweep(config, grid, out.resolve(), stop_early)
        if site:
            return submit_sweep(planned, site)
        run_sweep(planned, workers)
        report_sweep(planned)


def status(run: str) -> None:
    """Show a run's stages, checkpoints and scores, or a sweep's."""
    from polymt.pipeline.status import print_status

    print_status(run)


def slurm_task(
    config: Path,
    meeting: Annotated[Path, typer.Option()],
    overrides: Overrides = None,
    only: Only = None,
    interface: str | None = None,
) -> None:
    """What a batch script runs on each of its nodes. `config` may be a sweep's folder."""
    from polymt.distributed.slurm.allocation import run_task

    def work(address: str) -> None:
        from polymt.pipeline.run import run_config
        from polymt.pipeline.sweep import Sweep
        from polymt.pipeline.sweep_report import report_sweep

        on_cluster = [*(overrides or ()), f"cluster.address={address}"]
        if not config.is_dir():
            return run_config(_config(config, on_cluster), only)
        Sweep.open(config).run_trial(int(os.environ["SLURM_ARRAY_TASK_ID"]), on_cluster)
        report_sweep(Sweep.open(config))

    run_task(meeting, interface, work)


COMMANDS = (train, demo, init, check, fetch, prepare, run, sweep, submit, status)
