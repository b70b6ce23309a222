"""A language model's continuations: of each line of stdin, or of each picture's upper half."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from polymt.commands.parts import as_they_come
from polymt.config.entries import Reading
from polymt.config.languages import IMAGE, PIXELS, known_language
from polymt.config.search import Search
from polymt.corpus.loose import read_input
from polymt.decode.prompts import continue_prompts
from polymt.decode.searcher import Searcher
from polymt.errors import PolymtError
from polymt.files import write_bytes
from polymt.media.files import require_decoders, require_file
from polymt.media.pictures import DIGITS_PER_PIXEL, line_as_png, picture_as_line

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


def complete_pictures(searcher: Searcher, files: Sequence[Path], out: Path | None, search: Search, seed: int) -> None:
    if (size := searcher.tokenizer.picture_size) is None:
        raise PolymtError("this model continues the lines of stdin. Pictures and --out are for one with a palette.")
    if not files or out is None:
        raise PolymtError("this model completes pictures: name some, and a folder for the results with --out")
    if size**2 > searcher.longest:
        raise PolymtError(f"a picture has {size**2:,} pixels, and this model has room for {searcher.longest:,} tokens")
    require_decoders(IMAGE)
    places, inputs = [out / f"{file.stem}.png" for file in files], {file.resolve() for file in files}
    for place, count in Counter(places).items():
        if count > 1 or place.resolve() in inputs:
            raise PolymtError(f"{place} would be overwritten: it is an input, or the place of several results")
    given, halves = size // 2 * size, []
    for file in files:
        require_file(file)
        halves.append(picture_as_line(file, size)[: given * DIGITS_PER_PIXEL])
    for place, line in zip(
        places, continue_prompts(searcher, halves, PIXELS, search, size**2 - given, seed, 1), strict=True
    ):
        write_bytes(place, line_as_png(line, size))
        print(place)
