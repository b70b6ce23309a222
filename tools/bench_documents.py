"""The time and memory of each document format, apart from the model's: a stand-in writes the text in capitals.

python -m tools.bench_documents [--megabytes 5 50] [--formats json po]
"""

import argparse
import io
import resource
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor

from polymt.inference.documents import Job, translate_document
from tests.inference.documents.support import in_capitals

TEXT = "A man in a blue shirt is standing on a ladder, and cleans window {0} of the old house beside the station."
CUE = "00:00:01{1}000 --> 00:00:02{1}000\n"
# What comes before, each of many entries, and what comes after.
SHAPES = {
    "srt": ("", "{0}\n" + CUE.replace("{1}", ",") + f"<i>{TEXT}</i>\n\n", ""),
    "vtt": ("WEBVTT\n\n", CUE.replace("{1}", ".") + f"{TEXT}\n\n", ""),
    "ass": ("[Events]\n", f"Dialogue: 0,0:00:01.00,0:00:03.00,Default,,0,0,0,,{TEXT}\n", ""),
    "markdown": ("", f"- {TEXT} *Look* at [it](a.html).\n\n{TEXT}\n\n", ""),
    "html": ("<html>", f"<p>{TEXT} <b>Look</b> at it.</p>", "</html>"),
    "po": ("", f'#: a.c:{{0}}\n#, c-format\nmsgid "{TEXT} %s"\nmsgstr ""\n\n', ""),
    "xliff": (
        "<xliff><file>",
        f'<trans-unit id="{{0}}"><source>{TEXT}<x id="1"/></source></trans-unit>',
        "</file></xliff>",
    ),
    "json": ("{", f'"key{{0}}": "{TEXT}", ', '"last": 0}'),
    "yaml": ("en:\n", f"  key{{0}}: {TEXT}\n", ""),
    "docx": (
        '<w:document xmlns:w="w">',
        f"<w:p><w:r><w:t>{TEXT}</w:t></w:r><w:r><w:rPr><w:b/></w:rPr><w:t> Look.</w:t></w:r></w:p>",
        "</w:document>",
    ),
}


def measured(format_: str, megabytes: int) -> str:
    before, entry, after = SHAPES[format_]
    count = megabytes * 10**6 // len(entry.format(10**5))
    content = (before + "".join(map(entry.format, range(count))) + after).encode()
    if format_ == "docx":
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("word/document.xml", content)
        content = packed.getvalue()
    began = time.process_time()
    made = translate_document(content, format_, Job("file", "en", "de", in_capitals))
    assert made != content
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"{format_}, {megabytes} MB: {time.process_time() - began:.1f} s, {peak:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[5, 50])
    parser.add_argument("--formats", nargs="+", default=list(SHAPES))
    options = parser.parse_args()

    for format_ in options.formats:
        for megabytes in options.megabytes:
            with ProcessPoolExecutor(1) as fresh:  # so that its peak is its own
                print(fresh.submit(measured, format_, megabytes).result(), flush=True)


if __name__ == "__main__":
    main()
