"""Decoding speed beside transformers' generate and CTranslate2, in float32 on one thread, in turns.

    python tools/bench_decode.py RUN SOURCE TARGET [--lines 300] [--rounds 3] [--int8]

It translates the run's first validation set. The peers get length-sorted batches, of the size that is fastest for
them. The stages are timed whole, with filtering, scoring and writing, against CTranslate2 translating the same lines.
Evaluation covers every direction of the set.

--int8 instead times beam 4 with int8 and a shortlist, beside CTranslate2's int8 without and with the same shortlist.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import ctranslate2
import numpy as np
import torch
import transformers
from peer import padded
from turns import seconds_in_turns, speed_ratio

from polymt import Translator
from polymt.convert.to_ctranslate2 import forced_pieces
from polymt.core.config.stages import BacktranslateStage, EvaluateStage
from polymt.core.files import write_lines
from polymt.core.ragged import Ragged
from polymt.data.shards.manifest import CorpusReader, HeldOutSet, PreparedData
from polymt.data.shards.synthetic import load_corpora
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import score
from polymt.data.text.pieces import PAD
from polymt.data.text.template import SpecialTokens
from polymt.inference.search.searcher import shortlist_of
from polymt.inference.teacher import Teacher
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.job import Evaluation, Route
from polymt.pipeline.evaluation.results import saved_scores
from polymt.pipeline.stages.backtranslate import back_translate
from polymt.pipeline.stages.evaluate import evaluate
from polymt.pipeline.stages.export import export


class Peers:
    def __init__(self, run: Path, source: str, target: str, folder: Path, device: str = "cpu") -> None:
        self.model, self._target, self._folder = find_model(run), target, folder
        self._tokenizer, self._frame = self.model.tokenizer, self.model.tokenizer.special_tokens(source, target)
        export(self.model, folder / "float", "ctranslate2", "float32")
        precision = "float16" if device == "cuda" else "float32"
        self._ctranslate2 = ctranslate2.Translator(
            str(folder / "float"), device, compute_type=precision, intra_threads=1
        )

    @cached_property
    def _hf(self) -> Any:
        export(self.model, self._folder / "hf", "hf", "float32")
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(self._folder / "hf")
        model.generation_config.bad_words_ids = None  # which only slows it
        return model

    @cached_property
    def _int8(self) -> Any:
        export(self.model, self._folder / "int8", "ctranslate2", "int8")
        ids = *shortlist_of(self._target, self.model), *self._frame.decoder_prefix
        always = " ".join(self._tokenizer.pieces()[id_] for id_ in ids)
        write_lines(
            self._folder / "int8/vmap.txt", [f"\t{always}"]
        )  # without a key, they are candidates for any source
        return ctranslate2.Translator(str(self._folder / "int8"), intra_threads=1, compute_type="int8")

    def _framed(self, lines: list[str], special: SpecialTokens) -> Ragged:
        return Ragged.of(self._tokenizer.encode(lines)).wrapped(special.before_source, special.after_source)

    def transformers(self, lines: list[str], beam: int, size: int) -> None:
        texts = self._framed(lines, self._frame)
        for rows in np.array_split(np.argsort(texts.lengths), -(-len(texts) // size)):
            ids = padded(texts.take(rows), PAD)
            decoder_prefix = torch.tensor([self._frame.decoder_prefix] * len(rows))
            limits = {"num_beams": beam, "max_length": 3 * ids.shape[1] + 12}
            output = self._hf.generate(ids, attention_mask=ids != PAD, decoder_input_ids=decoder_prefix, **limits)
            self._tokenizer.decode_all(output.tolist())

    def ctranslate2(self, lines: list[str], beam: int, size: int, direction: tuple[str, str] | None = None) -> None:
        self._run(
            self._ctranslate2,
            lines,
            self._tokenizer.special_tokens(*direction) if direction else self._frame,
            beam,
            size,
        )

    def int8(self, lines: list[str], beam: int, size: int, use_vmap: bool = False) -> list[str]:
        ids = {piece: id_ for id_, piece in enumerate(self._tokenizer.pieces())}
        results = self._run(self._int8, lines, self._frame, beam, size, use_vmap=use_vmap)
        return self._tokenizer.decode_all([[ids[piece] for piece in result.hypotheses[0]] for result in results])

    def _run(self, translator: Any, lines: list[str], special: SpecialTokens, beam: int, size: int, **options):
        pieces, texts = self._tokenizer.pieces(), self._framed(lines, special)
        return translator.translate_batch(
            [[pieces[id_] for id_ in ids] for ids in texts.tolist()],
            [forced_pieces(self._tokenizer, special.decoder_prefix)] * len(lines),
            beam_size=beam,
            max_batch_size=size,
            max_decoding_length=min(
                3 * texts.lengths.max() + 12, self.model.config.max_length - len(special.decoder_prefix)
            ),
            **options,
        )


def fastest(
    translate: Callable[[list[str], int, int], object], lines: list[str], beam: int, sizes: tuple[int, ...] = (32, 128)
) -> Callable[[], object]:
    translate(lines[:1], beam, 1)  # loads it
    trials = seconds_in_turns({size: partial(translate, lines, beam, size) for size in sizes}, 1)
    return partial(translate, lines, beam, min(trials, key=trials.get))


def report(title: str, lines: int, systems: dict[str, Callable[[], object]], rounds: int) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = seconds_in_turns(systems, rounds)
    own = seconds.pop("polymt")
    ratios = "; ".join(f"{speed_ratio(own, other)} times {name}" for name, other in seconds.items())
    print(f"{title}: {lines / median(own):.0f} lines/s; {ratios}")


def compare_int8(translator: Translator, peers: Peers, test: HeldOutSet, options: argparse.Namespace) -> None:
    whole, target = test.lines(options.source), options.target
    lines = whole[: options.lines]
    own = partial(translator.translate, to=target, source=options.source, split=False)
    systems = {
        "polymt": partial(own, lines, int8=True, shortlist=True),
        "polymt in float32": partial(own, lines),
        "ctranslate2 int8": fastest(peers.int8, lines, 4),
        "ctranslate2 int8 with the shortlist": fastest(partial(peers.int8, use_vmap=True), lines, 4),
    }
    report("int8 and a shortlist", len(lines), systems, options.rounds)
    outputs = {
        "polymt in float32": own(whole),
        "polymt in int8": own(whole, int8=True),
        "polymt in int8 with the shortlist": own(whole, int8=True, shortlist=True),
        "ctranslate2 int8 with the shortlist": peers.int8(whole, 4, 32, use_vmap=True),
    }
    for name, output in outputs.items():
        print(f"{name}: BLEU {score(output, [test.lines(target)], target).bleu:.2f} on all {len(whole):,} lines")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--lines", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--int8", action="store_true")
    options = parser.parse_args()

    torch.set_num_threads(1)
    source, target, data = options.source, options.target, PreparedData.load(options.run / "data")
    lines, translator = data.valid[0].lines(source)[: options.lines], Translator.load(options.run, device="cpu")
    with tempfile.TemporaryDirectory() as root:
        peers = Peers(options.run, source, target, Path(root))
        if options.int8:
            return compare_int8(translator, peers, data.valid[0], options)
        for beam in (1, 4):
            systems = {"polymt": partial(translator.translate, lines, target, source=source, beam=beam, split=False)}
            systems |= {name: fastest(getattr(peers, name), lines, beam) for name in ("transformers", "ctranslate2")}
            report(f"beam {beam}", len(lines), systems, options.rounds)

        def scoring() -> Path:
            stage = EvaluateStage(kind="evaluate", lines=len(lines))
            job = Evaluation(stage, Path(tempfile.mkdtemp(dir=root)), peers.model, "cpu")
            evaluate("bench", job, data.valid[:1], {data.valid[0].name: 0}, map)
            return job.folder

        def same_translations(scored: Path, beam: int, size: int) -> None:
            for row in saved_scores(scored):
                via, first = row["pivot"], row["source"]
                text = Route(data.valid[0], first, via).path(scored) if via else data.valid[0].path(first)
                peers.ctranslate2(list(read_lines(text))[: len(lines)], beam, size, (via or first, row["target"]))

        def making() -> Path:
            texts = {"directions": [f"{target}-{source}"], "lines": len(lines), "corpora": monolingual}
            stage = BacktranslateStage(kind="backtranslate", search={"beam": 4}, **texts)
            folder = Path(tempfile.mkdtemp(dir=root)) / "made"
            teacher = Teacher(peers.model, data.tokenizer, peers.model.config.max_length - 2, "cpu")
            back_translate(stage, folder, teacher, data.corpora, 1, map)
            return folder

        scored, settings = scoring(), systems["ctranslate2"].args[1:]
        systems = {"polymt": scoring, "ctranslate2": partial(same_translations, scored, *settings)}
        report("evaluation", len(lines) * len(saved_scores(scored)), systems, options.rounds)
        monolingual = [corpus.name for corpus in data.corpora if corpus.kind == "monolingual"]
        if not monolingual:
            return
        (made,) = load_corpora(making())
        real = data.tokenizer.decode_all(CorpusReader(made, ()).read(0, made.examples)[1].tolist())
        alone = partial(peers.ctranslate2, real, *settings)
        report("back-translation", len(lines), {"polymt": making, "ctranslate2": alone}, options.rounds)


if __name__ == "__main__":
    main()
