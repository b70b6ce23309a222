"""A document's bytes to text, and back with the line ends that it had."""

import io
from dataclasses import dataclass
from typing import IO, Self

from polymt.errors import PolymtError
from polymt.text.lines import decode_lines

MOST_BYTES = 64 << 20  # a document is held whole


@dataclass(frozen=True)
class Saved:
    text: str  # its lines end in LF
    line_end: str
    has_byte_order_mark: bool

    @classmethod
    def read(cls, stream: IO[bytes], name: str, encoding: str) -> Self:
        if len(content := stream.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise PolymtError(f"{name} is over {MOST_BYTES >> 20} MB, too large for a document. Divide it.")
        text = "\n".join(decode_lines(io.BytesIO(content), name, encoding)).replace("\r", "\n")
        whole = content.decode(encoding)
        return cls(text + "\n" * whole.endswith("\n"), "\r\n" if "\r\n" in whole else "\n", whole.startswith("\ufeff"))

    def bytes_of(self, text: str, encoding: str = "utf-8") -> bytes:
        text = "\ufeff" * self.has_byte_order_mark + text.replace("\n", self.line_end)
        return text.encode(encoding, "xmlcharrefreplace")
