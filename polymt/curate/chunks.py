"""A corpus in parts, each a task for one worker."""

from dataclasses import dataclass

from polymt.corpus.manifest import Corpus
from polymt.corpus.reader import CorpusReader
from polymt.corpus.shards import Examples


@dataclass(frozen=True)
class Chunk:
    corpus: Corpus
    start: int
    stop: int

    @property
    def name(self) -> str:
        return ".".join([self.corpus.name, *self.corpus.languages, str(self.start)])

    def read(self) -> Examples:
        return CorpusReader(self.corpus, ()).read(self.start, self.stop)


def chunks_of(corpus: Corpus, size: int) -> list[Chunk]:
    return [Chunk(corpus, start, min(start + size, corpus.examples)) for start in range(0, corpus.examples, size)]
