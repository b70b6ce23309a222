"""Word's .docx: a zip archive, of which some parts are XML with paragraphs."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats.xml_tree import Element, unescaped
from polymt.data.text.lines import DAMAGE

MOST_UNPACKED_BYTES, MOST_XML_BYTES = 512 << 20, 128 << 20
_TEXT_PART = regex.compile(r"word/(?:document|header|footer|footnotes|endnotes|comments)\d*\.xml")
_NOT_SHOWN = {"p", "del", "moveFrom", "pPr"}  # a text box's paragraphs count on their own
_SIGNS = {"tab": " ", "br": " ", "cr": " ", "noBreakHyphen": "-"}


@contextmanager
def opened(content: bytes, name: str) -> Iterator[zipfile.ZipFile]:
    """zipfile never unpacks more than a member's stated size, so the limits hold."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            sizes = [(member.file_size, member.filename.endswith(".xml")) for member in archive.infolist()]
            if sum(size for size, _ in sizes) > MOST_UNPACKED_BYTES:
                raise PolymtError(f"{name} unpacks to over {MOST_UNPACKED_BYTES >> 20} MB. Divide it.")
            if sum(size for size, is_xml in sizes if is_xml) > MOST_XML_BYTES:
                raise PolymtError(f"{name} unpacks to over {MOST_XML_BYTES >> 20} MB of XML. Divide it.")
            if not any(part.startswith("word/document") for part in text_parts(archive)):
                raise PolymtError(f"{name} is no Word document: it has no word/document.xml")
            yield archive
    except (*DAMAGE, RuntimeError, UnicodeError) as error:  # the second is for passwords and unknown methods
        raise PolymtError(f"{name} cannot be read as .docx. It may be damaged, or have a password: {error}") from None


def text_parts(archive: zipfile.ZipFile) -> list[str]:
    return sorted(set(filter(_TEXT_PART.fullmatch, archive.namelist())))


def text_of(element: Element, document: str) -> str:
    """Of a paragraph, with its tracked changes accepted."""
    if element.name == "t":
        return unescaped(element.content(document))
    inner = (text_of(child, document) for child in element.children if child.name not in _NOT_SHOWN)
    return _SIGNS.get(element.name) or "".join(inner)
