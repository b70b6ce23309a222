"""Small random models of transformers' real classes, with their real tokenizer classes."""

import io
import json

import pytest
import sentencepiece
import torch
import transformers

from polymt.convert.from_transformers import import_model
from polymt.data.text.lines import read_lines

# The model's class, the tokenizer's, and how it writes English and German.
FAMILIES = {
    "mbart25": ("MBart", "MBartTokenizer", "en_XX", "de_DE"),
    "mbart50": ("MBart", "MBart50Tokenizer", "en_XX", "de_DE"),
    "nllb": ("M2M100", "NllbTokenizer", "eng_Latn", "deu_Latn"),
    "m2m100": ("M2M100", "M2M100Tokenizer", "en", "de"),
    "bart": ("Bart", "BartTokenizer", None, None),
}
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def _tokenizer(family, lines, folder):
    kind = getattr(transformers, FAMILIES[family][1])
    if family == "bart":
        vocab = {name: id_ for id_, name in enumerate([*SPECIAL, "<mask>"])}
        return kind(vocab=vocab, merges=[]).train_new_from_iterator([lines], 500, show_progress=False)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=200,
        model_type="unigram" if "mbart" in family else "bpe",
        minloglevel=2,
    )
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    names = pieces.id_to_piece(list(range(3, len(pieces))))
    if family == "m2m100":  # its ids are not in SentencePiece's order, and like the real one it lacks some pieces
        names = [name for name in names if name not in ("ar", "ä", "▁in")]
        (folder / "vocab.json").write_text(json.dumps({name: id_ for id_, name in enumerate(SPECIAL + names[::-1])}))
        return kind(folder / "vocab.json", str(folder / "sentencepiece.bpe.model"))
    if family == "nllb":
        cuts = [(name[:at], name[at:]) for name in names for at in range(1, len(name))]
        vocab = {name: id_ for id_, name in enumerate(SPECIAL + names)}
        return kind(vocab=vocab, merges=[cut for cut in cuts if set(cut) <= vocab.keys()])
    first = SPECIAL if family == "mbart25" else ["<unk>", "<s>", "</s>"]  # MBart50 reorders SentencePiece's itself
    return kind(vocab=[(name, 0.0) for name in first] + [(x, pieces.get_score(pieces.piece_to_id(x))) for x in names])


def random_model(prefix, vocab_size, **changes):
    both = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in both.items()}
    sizes |= {"vocab_size": vocab_size, "d_model": 16, "max_position_embeddings": 64}
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(getattr(transformers, f"{prefix}Config")(**sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)  # so that biases and norms matter too
    return model.eval()


@pytest.fixture(scope="session")
def foreign(once, toy_recipe):
    """`foreign(family)` is a folder with `theirs/`, as transformers saves it, and `ours/`, imported from that."""

    def folder_of(family):
        def make(folder):
            lines = [
                line for code in ("en", "de") for line in list(read_lines(toy_recipe.parent / f"mono.{code}"))[:900]
            ]
            tokenizer = _tokenizer(family, lines, folder)
            rows = max(*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_code_to_id", {}).values()) + 1
            changes = {"activation_function": "relu", "scale_embedding": True} if family == "mbart50" else {}
            random_model(FAMILIES[family][0], rows + 3 * (family == "m2m100"), **changes).save_pretrained(
                folder / "theirs"
            )
            tokenizer.save_pretrained(folder / "theirs")
            import_model(str(folder / "theirs"), folder / "ours")

        return once(f"foreign-{family}", make)

    return folder_of
