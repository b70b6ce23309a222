"""Training a SentencePiece model."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence

import regex
import sentencepiece

from polymt.core.config.recipe import TokenizerSpec
from polymt.core.errors import PolymtError
from polymt.data.text.identify import letters_like
from polymt.data.text.pieces import BOS, EOS, PAD, UNK
from polymt.data.text.words import UNSPACED

_LETTER_OF_NO_SCRIPT = regex.compile(
    rf"(?V1)([\p{{Lm}}&&\p{{Script=Common}}])(?=([\p{{L}}--[\p{{Script=Common}}{UNSPACED}]]))"
)


def _substitutes(lines: Sequence[str]) -> dict[str, str]:
    """SentencePiece joins no letters of two scripts, and some, such as Hawaiian's glottal stop, belong to none.

    So each is trained as an unused letter of the script that it stands in.
    """
    neighbours: dict[str, Counter[str]] = defaultdict(Counter)
    for line in lines:
        if not line.isascii():
            for letter, neighbour in _LETTER_OF_NO_SCRIPT.findall(line):
                neighbours[letter][neighbour] += 1
    used, substitutes = set().union(*lines) if neighbours else set(), dict[str, str]()
    for letter, counts in sorted(neighbours.items()):
        if unused := next(
            (candidate for candidate in letters_like(counts.most_common(1)[0][0]) if candidate not in used), None
        ):
            used.add(unused)
            substitutes[letter] = unused
    return substitutes


def train_pieces(lines: Sequence[str], symbols: list[str], spec: TokenizerSpec) -> bytes:
    model, substitutes = io.BytesIO(), _substitutes(lines)
    if substitutes:
        table = str.maketrans(substitutes)
        lines = [line.translate(table) for line in lines]
    try:
        sentencepiece.SentencePieceTrainer.train(
            # The trainer skips long lines, so they go in as parts.
            sentence_iterator=(line[at : at + 1000] for line in lines for at in range(0, len(line), 1000)),
            model_writer=model,
            model_type={"character": "char"}.get(spec.type, spec.type),
            vocab_size=spec.vocab_size,
            hard_vocab_limit=False,
            normalization_rule_name="identity",  # the default rewrites Persian, Thai and Chinese
            byte_fallback=True,
            character_coverage=0.9999,
            control_symbols=symbols,
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
            num_threads=8,  # fixed, because unigram's sums depend on it
            minloglevel=2,
        )
    except RuntimeError as error:
        needed = regex.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        reason = f"its characters and special ids alone need {needed[1]}" if needed else str(error)
        raise PolymtError(f"cannot train a tokenizer with vocab_size {spec.vocab_size}: {reason}") from None
    return _finished(model.getvalue(), substitutes, spec) if substitutes or spec.type == "unigram" else model.getvalue()


def _finished(model: bytes, substitutes: dict[str, str], spec: TokenizerSpec) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto, letters = ModelProto.FromString(model), {ord(unused): letter for letter, unused in substitutes.items()}
    for piece in proto.pieces:
        if piece.type == piece.NORMAL:
            piece.piece = piece.piece.translate(letters)
        if spec.type == "unigram":
            # Rounded scores add up alike in 32 and 64 bits, so an exported tokenizer breaks near ties the same way.
            piece.score = round(piece.score * 256) / 256
    return proto.SerializeToString()
