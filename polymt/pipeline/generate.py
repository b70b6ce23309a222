"""A language model's continuations of each line of stdin."""

import sys

from polymt.core.config.languages import known_language
from polymt.core.config.recipe import Reading
from polymt.core.config.stages import Search
from polymt.core.errors import PolymtError
from polymt.data.inputs import as_they_come, read_input
from polymt.inference.prompts import continue_prompts
from polymt.inference.search.searcher import Searcher

_PROMPTS_AT_ONCE = 2048


def continue_stdin(
    searcher: Searcher, lang: str | None, search: Search, max_tokens: int, seed: int, reading: Reading
) -> None:
    known = searcher.tokenizer.languages
    if not lang and len(known) > 1:
        raise PolymtError(f"give the prompts' language with --lang: {', '.join(known)}")
    language = known_language(lang or known[0], known)
    continue_prompts(searcher, [], language, search, max_tokens, seed, 1)  # refuses the model before anything is typed
    done = 0
    for lines in as_they_come(read_input([], language, reading), _PROMPTS_AT_ONCE):
        continued = continue_prompts(searcher, lines, language, search, max_tokens, seed, done + 1)
        sys.stdout.buffer.write("".join(f"{line}\n" for line in continued).encode())
        sys.stdout.buffer.flush()
        done += len(lines)
