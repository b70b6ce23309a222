"""What the model will see for each task, as text."""

from collections.abc import Iterator
from itertools import groupby

from polymt.cluster.workers import workers_for
from polymt.config.schema import Config
from polymt.errors import PolymtError
from polymt.model.shape import Shape
from polymt.pipeline.data import data_of_run
from polymt.pipeline.folder import exclusive
from polymt.pipeline.initial import starting_model, tokenizer_source
from polymt.seeds import generator
from polymt.stages.seam import Start
from polymt.stages.train import train_job
from polymt.stream.batch import HIDDEN_ROW, MEDIUM_ROW, NO_LABEL, Batch, Split
from polymt.stream.windows import Windows
from polymt.text.pieces import EOS
from polymt.text.tokenizer import Tokenizer


def _readable(ids: list[int], tokenizer: Tokenizer) -> str:
    """A run of positions that predict nothing shows as `·`."""
    kinds = dict.fromkeys([EOS, *tokenizer.never_generated], "special")
    kinds |= {NO_LABEL: "none", MEDIUM_ROW: "rows", HIDDEN_ROW: "hidden"}
    parts = []
    for kind, run in groupby(ids, key=lambda id_: kinds.get(id_, "text")):
        if kind == "text":
            parts.append(tokenizer.decode(list(run)))
        elif kind in ("rows", "hidden"):
            parts.append(f"[{len(list(run))} {kind}]")
        else:
            parts += ["·"] if kind == "none" else [tokenizer.pieces()[id_] for id_ in run]
    return " ".join(parts)


def _sides(example: Batch, shape: Shape) -> Iterator[tuple[str, list[int]]]:
    if shape.encoder_layers:
        yield "input", example.source.tokens.tolist()
    if example.transcripts and len(example.transcripts.tokens):
        yield "target", example.transcripts.tokens.tolist()
        return
    if example.masked_labels and len(example.masked_labels.tokens):
        yield "target", example.masked_labels.tokens.tolist()
        return
    opening = example.decoder_input.tokens[: 1 + sum(example.labels.tokens == NO_LABEL)]
    yield "opening" if shape.encoder_layers else "input", opening.tolist()
    yield "target", [id_ for id_ in example.labels.tokens.tolist() if id_ != NO_LABEL]


def print_examples(config: Config, count: int) -> None:
    """It prepares the data, as `run` would. Synthetic corpora do not exist yet."""
    model = starting_model(config)
    with exclusive(config.run_dir), workers_for(config.cluster) as workers:
        data = data_of_run(config, workers, tokenizer_source(config, model))
    for name, stage in config.train_stages.items():
        try:
            job = train_job(name, stage, Start(config, data, data.corpora, model))
        except PolymtError:
            print(f"\n{name}: no examples, until the stages before it have run")
            continue
        windows, rng, streams = Windows(job.plan, Split()), generator(config.seed), job.plan.streams
        for task in stage.tasks:
            print(f"\n{name}: {task}")
            own = [index for index, stream in enumerate(streams) if stream.task == task]
            for number in range(count):
                index, start = own[number % len(own)], number // len(own)
                while not len(batch := windows.examples(index, start, start + 1, rng)):
                    start += 1  # that one was too long
                for place, (side, ids) in enumerate(_sides(batch.take(rng.integers(len(batch), size=1)), job.shape)):
                    print(f"  {streams[index].label if not place else '':8}{side:8}{_readable(ids, data.tokenizer)}")
