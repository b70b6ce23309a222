"""What each format's own parser finds in a document, apart from its text. `tools/check_documents.py` uses it too."""

import html
import io
import json
from collections import Counter

import docx
import lxml.html
import polib
import pysubs2
import regex
import srt
import webvtt
import yaml
from lxml import etree
from markdown_it import MarkdownIt
from mdit_py_plugins.front_matter import front_matter_plugin
from pyicumessageformat import Parser

from polymt.inference.documents.html import INLINE_TAGS

_PROTECTED = regex.compile(
    r"https?://[\w./-]*\w|%\d\$[sd]|%\(\w+\)[sd]|(?<!%)%[sd]|\{\w+\}|[\w.]+@\w+\.org|\p{Emoji_Presentation}|</?[biu]>"
)
_SHOWN = ("alt", "title", "placeholder", "aria-label", "content", "value")
_IN_ANY_NUMBER = ("r", "t", "rPr", "proofErr", "lastRenderedPageBreak", "softHyphen", "noBreakHyphen", "bidi", "pPr")
_INLINE = {*INLINE_TAGS, "code", "img", "input", "kbd", "samp", "svg", "tt", "var", "wbr"}


def spans(text):
    return Counter(_PROTECTED.findall(text))


def _of_html(document):
    """Blocks keep their order. Inline elements may change places within theirs, but not their parent."""
    blocks, inline = [], Counter()
    for element in (
        root := lxml.html.document_fromstring(document.encode(), lxml.html.HTMLParser(encoding="utf-8"))
    ).iter(etree.Element):
        attributes = tuple(
            (key, "" if key in _SHOWN else value) for key, value in element.items() if key not in ("lang", "dir")
        )
        code = element.text_content() if element.tag in ("code", "pre", "script", "style") else ""
        described = tuple(each.tag for each in element.iterancestors()), element.tag, attributes, code
        inline[described] += 1
        blocks += [described] * (element.tag not in _INLINE and element.tag != "br")
    return blocks, inline, spans(" ".join(root.itertext()))


def _of_markdown(document):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(front_matter_plugin)
    tokens = [
        (each.type, each.tag, each.content if each.type in ("fence", "front_matter") else "")
        for each in parser.parse(document)
    ]
    return tokens, _of_html(f"<body>{parser.render(document)}</body>")


def _of_srt(document):
    return [(cue.index, cue.start, cue.end, len(cue.content.splitlines())) for cue in srt.parse(document)], spans(
        document
    )


def _of_webvtt(document):
    cues = [(cue.identifier, cue.start, cue.end, len(cue.lines), cue.voice) for cue in webvtt.from_string(document)]
    return cues, [line for line in document.splitlines() if "-->" in line], spans(html.unescape(document))


def _of_catalog(document):
    """A translation's spans, or else its source's."""
    entries = polib.pofile(document)
    return [
        (
            e.msgctxt,
            e.msgid,
            {*e.flags} - {"fuzzy"},
            e.comment,
            e.occurrences,
            spans(e.msgstr or e.msgstr_plural.get(0) or e.msgid),
        )
        for e in entries
    ]


def _of_xliff(document):
    found = []
    for source in etree.fromstring(document.encode()).iter("{*}source"):
        target = source.getparent().find("{*}target")
        shown = source if target is None or not "".join(target.itertext()) else target
        inline = Counter((each.tag, tuple(each.items())) for each in shown.iterdescendants())
        found.append((etree.tostring(source, with_tail=False), inline, spans(" ".join(shown.itertext()))))
    return found


def _of_ass(document):
    events = pysubs2.SSAFile.from_string(document, "ass")
    return [
        (e.type, e.start, e.end, e.style, e.name, Counter(regex.findall(r"\{[^}]*\}|\\N|[{}]", e.text))) for e in events
    ]


def of_message(text):
    """The arguments of an ICU message, each with its kind and its branches."""

    def arguments(parts):
        for part in (part for part in parts if isinstance(part, dict)):
            yield part["name"], part.get("type")
            for selector, branch in part.get("options", {}).items():
                yield part["name"], selector
                yield from arguments(branch)

    return set(arguments(Parser().parse(text)))


def _of_strings(value):
    if isinstance(value, dict):
        return {"de" if key == "en" else key: _of_strings(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_of_strings, value))
    if isinstance(value, str):
        return of_message(value) if regex.search(r", (plural|select),", value) else (spans(value), value.count("{"))
    return value


def of_docx(content):
    """For each paragraph: its elements but for runs of text, and the formats that its words have."""
    found = []
    for part in sorted(docx.Document(io.BytesIO(content)).part.package.iter_parts(), key=lambda part: part.partname):
        if not regex.search(r"/(document|header|footer|footnotes|endnotes|comments)\d*.xml", part.partname):
            continue
        for paragraph in etree.fromstring(part.blob).iter("{*}p"):
            names = [
                etree.QName(inner).localname
                for inner in paragraph.iterdescendants()
                if not list(inner.iterancestors("{*}rPr"))
            ]
            formats = {
                etree.QName(x).localname
                for x in paragraph.iterfind(".//{*}r/{*}rPr/*")
                if "".join(x.getparent().getparent().itertext()).strip()
            }
            found.append((Counter(x for x in names if x not in _IN_ANY_NUMBER), formats - {"lang", "noProof", "rtl"}))
    return found


STRUCTURE = {
    ".ass": _of_ass,
    ".json": lambda document: _of_strings(json.loads(document)),
    ".yml": lambda document: _of_strings(yaml.safe_load(document)),
    ".html": _of_html,
    ".md": _of_markdown,
    ".srt": _of_srt,
    ".vtt": _of_webvtt,
    ".po": _of_catalog,
    ".xlf": _of_xliff,
}
STRUCTURE |= {".pot": _of_catalog, ".xliff": _of_xliff, ".txt": lambda document: list(map(spans, document.split("\n")))}
