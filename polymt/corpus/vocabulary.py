"""A prepared folder's tokenizer: the one that the recipe names, a model's adapted, or one trained on a sample."""

import shutil
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path

from polymt.config.entries import TextSet
from polymt.config.languages import medium_of
from polymt.config.recipe import Recipe, TokenizerSpec
from polymt.console import say
from polymt.corpus.held_out import key_of
from polymt.corpus.shares import divide
from polymt.corpus.spill import Spill
from polymt.corpus.store import find_tokenizer
from polymt.errors import PolymtError
from polymt.files import written_aside
from polymt.text.adapt import adapt
from polymt.text.tokenizer import Tokenizer

_BYTES_PER_LINE = 500  # a longer line, or a document, counts as several


def check_given_tokenizer(recipe: Recipe) -> None:
    if recipe.tokenizer.trim and not (recipe.tokenizer.adapt or recipe.tokenizer.path):
        raise PolymtError("tokenizer.trim needs a model to trim: set model.init, or tokenizer.adapt in a recipe")
    if recipe.tokenizer.path:
        known = find_tokenizer(recipe.tokenizer.path).languages
        if unknown := sorted(set(recipe.languages) - set(known)):
            raise PolymtError(
                f"the tokenizer in {recipe.tokenizer.path} has no tag for {', '.join(unknown)}, only for "
                f"{', '.join(known)}. Leave out tokenizer.path to train a new one, or use tokenizer.adapt."
            )


def make_tokenizer(recipe: Recipe, spills: Sequence[tuple[TextSet, Spill]], held_out: set[int], folder: Path) -> None:
    if recipe.tokenizer.path:
        with written_aside(folder) as aside:
            shutil.copytree(find_tokenizer(recipe.tokenizer.path).folder, aside)
        return
    if recipe.tokenizer.adapt:
        # Balancing would leave out lines of the larger languages, and trimming their pieces.
        sample = balanced_sample(recipe.tokenizer.model_copy(update={"temperature": 1}), spills, held_out)
        adapt(find_tokenizer(recipe.tokenizer.adapt), sample, recipe.tokenizer.trim, folder)
        return
    sample = balanced_sample(recipe.tokenizer, spills, held_out)
    lines = [line for lines in sample.values() for line in lines]
    lines += [line.upper() for line in lines[:: round(1 / share)]] if (share := recipe.tokenizer.upper_case) else []
    say(f"Training a {recipe.tokenizer.type} tokenizer on {len(lines):,} lines")
    Tokenizer.train(lines, recipe.languages, recipe.tokenizer, folder)


def balanced_sample(
    spec: TokenizerSpec, spills: Sequence[tuple[TextSet, Spill]], held_out: set[int]
) -> dict[str, list[str]]:
    """Lines shared among languages by temperature. A language with too few for its share repeats them."""
    available: Counter[str] = Counter()
    spills = [(corpus, spilled) for corpus, spilled in spills if not medium_of(corpus.languages[-1])]
    if not spills:
        raise PolymtError("there is no text to make a tokenizer of. Add a corpus with some, or set tokenizer.path.")
    for corpus, spilled in spills:
        size = max(spilled.rows, spilled.text_bytes // len(corpus.languages) // _BYTES_PER_LINE)
        available.update(dict.fromkeys(filterfalse(medium_of, corpus.languages), size))
    quota = divide(min(spec.sample_lines, available.total()), available, spec.temperature)
    sample: dict[str, list[str]] = {language: [] for language in available}
    for corpus, spilled in spills:
        languages = list(filterfalse(medium_of, corpus.languages))
        wanted = {language: -(-quota[language] * spilled.rows // available[language]) for language in languages}
        unseen = held_out if corpus.clean.held_out else set()
        columns = list(zip(*spilled.sample(max(1, *wanted.values())), strict=True))[-len(languages) :]
        for (language, count), column in zip(wanted.items(), columns, strict=True):
            texts = [lines for text in column if (lines := [x for x in text.split("\n") if key_of(x) not in unseen])]
            sample[language] += (line for index in range(count if texts else 0) for line in texts[index % len(texts)])
    if not any(sample.values()):
        raise PolymtError("every training line is also in a validation or test set; `clean: false` keeps them")
    return sample
