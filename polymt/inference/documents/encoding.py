"""A document's bytes to text, and back into the encoding and line ends that they had."""

import codecs
import io
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import IO, Self

import regex

from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.text.lines import decode_lines, open_bytes

_NAME = r"\K[\w.:-]+"
XML_ENCODING = regex.compile(rf"""\A\s*<\?xml[^>]*?encoding\s*=\s*["']{_NAME}""")
META_CHARSET = regex.compile(
    rf"""(?i)<!--.{{0,2000}}?-->(*SKIP)(*FAIL)|<meta\s[^<>]*?charset\s*=\s*["']?{_NAME}|{XML_ENCODING.pattern}""",
    regex.S,
)
CHARSET = regex.compile(rf'(?m)^(?:msgstr )?"(?:[^\n]*?\\n)?Content-Type:[^\n]*?charset={_NAME}')
_HEAD = 1 << 16  # where a declaration is looked for
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_LINE_END = regex.compile(r"\r\n?|\n")


def _marked(content: bytes) -> str | None:
    """What its byte order mark says."""
    return next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), None)


def _codec(name: str) -> str | None:
    """The name that all of an encoding's names share."""
    with suppress(LookupError):
        "".encode(name)
        return regex.sub(r"-(sig|le|be)$", "", codecs.lookup(name).name)
    return None


def _declared(content: bytes, declaration: regex.Pattern[str] | None) -> str:
    """An editor saves a file as UTF-8, and leaves its declaration. So that counts only where UTF-8 is in doubt."""
    found = declaration.search(content[:_HEAD].decode("latin-1")) if declaration else None
    if not found or (_codec(found[0]) or "utf").startswith("utf"):
        return "utf-8"
    with suppress(UnicodeError):
        if not content.decode().isascii():
            return "utf-8"
    # To a browser, Latin-1 is Windows' superset of it.
    return "cp1252" if declaration is META_CHARSET and _codec(found[0]) in ("iso8859-1", "ascii") else found[0]


def _warn_of_utf8(name: str, encoding: str) -> None:
    warn(f"{name}: the translation is in UTF-8, since {encoding} lacks some of its letters")


@dataclass(frozen=True)
class DocumentFile:
    text: str  # its lines end in LF
    line_ends: list[str]
    encoding: str
    byte_order_mark: str
    declaration: regex.Pattern[str] | None

    @classmethod
    def read(cls, content: bytes, name: str, encoding: str, declaration: regex.Pattern[str] | None = None) -> Self:
        """An `encoding` other than the default is the user's word, which holds against a declaration."""
        encoding = _marked(content) or (_declared(content, declaration) if _codec(encoding) == "utf-8" else encoding)
        whole = "\0"
        with suppress(UnicodeError):
            whole = content.decode(encoding)
        if "\0" in whole or whole.startswith(("%PDF-", "{\\rtf")):
            for _ in decode_lines(io.BytesIO(content), name, encoding):  # it names the line, or the format
                pass
            raise PolymtError(f"{name}: this is not {encoding.upper()} text")
        mark = "\ufeff" if whole.startswith("\ufeff") else ""
        ends = _LINE_END.findall(whole) if "\r" in whole else []
        return cls(
            _LINE_END.sub("\n", whole[len(mark) :]) if ends else whole[len(mark) :], ends, encoding, mark, declaration
        )

    def _with_line_ends(self, text: str) -> str:
        """Each line gets its own, unless lines were added or joined. Then all get the commonest."""
        if len(set(self.line_ends)) > 1 and text.count("\n") == len(self.line_ends):
            return "".join(line + end for line, end in zip_longest(text.split("\n"), self.line_ends, fillvalue=""))
        return text.replace("\n", Counter(self.line_ends).most_common(1)[0][0]) if self.line_ends else text

    def _declaring(self, text: str, encoding: str) -> str:
        found = self.declaration.search(text, 0, _HEAD) if self.declaration else None
        if not found or _codec(found[0]) == _codec(encoding):
            return text
        if self.declaration is META_CHARSET and encoding == "cp1252" and _codec(found[0]) in ("iso8859-1", "ascii"):
            return text
        name = regex.sub(r"^ISO8859", "ISO-8859", regex.sub(r"^CP(?=125)", "windows-", str(_codec(encoding)).upper()))
        return text[: found.start()] + name + text[found.end() :]

    def bytes_of(self, text: str, name: str, has_references: bool = False) -> bytes:
        """With `has_references`, as in HTML and XML, a file can spell any character in any encoding."""
        text = self._with_line_ends(text)
        try:
            declared = self.byte_order_mark + self._declaring(text, self.encoding)
            return declared.encode(self.encoding, "xmlcharrefreplace" if has_references else "strict")
        except UnicodeEncodeError:
            _warn_of_utf8(name, self.encoding)
            return self._declaring(text, "utf-8").encode()


def write_lines_like(source: Path, encoding: str, lines: Iterable[str], output: IO[bytes]) -> None:
    """With the source's encoding, its byte order mark and each line's end. Only at the end is it known if they fit."""
    with open_bytes(source) as stream:
        marked = _marked(stream.read(4))
    encoding = marked or codecs.lookup(encoding).name.removesuffix("-sig")
    with open_bytes(source) as stream, tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool:
        originals, fits = io.TextIOWrapper(stream, encoding, "replace", newline="\n"), True
        for line, original in zip(lines, originals, strict=False):
            spool.write(line + original[len(original.rstrip("\r\n")) :])
            fits = fits and line.encode(encoding, "ignore").decode(encoding) == line
        if not fits:
            _warn_of_utf8(str(source), encoding)
        spool.seek(0)
        writer = codecs.getwriter(encoding if fits else "utf-8")(output)
        writer.write("\ufeff" if marked else "")
        shutil.copyfileobj(spool, writer)
