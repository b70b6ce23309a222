"""Word documents, which python-docx makes and reads back."""

import io
import shutil
import subprocess
import zipfile
from copy import deepcopy

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from hypothesis import given, settings
from hypothesis import strategies as st

from polymt.core.errors import PolymtError
from polymt.inference.documents import Job, translate_document
from polymt.inference.markup.segments import text_of
from tests.inference.documents.structure import of_docx
from tests.inference.documents.support import in_capitals, writing
from tests.support import examples_of, polymt, prepare_files


def field(code, shown):
    runs = [
        '<w:fldChar w:fldCharType="begin"/>',
        f"<w:instrText>{code}</w:instrText>",
        '<w:fldChar w:fldCharType="separate"/>',
    ]
    return "".join(f"<w:r>{run}</w:r>" for run in [*runs, f"<w:t>{shown}</w:t>", '<w:fldChar w:fldCharType="end"/>'])


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


BOX = f"<v:shape xmlns:v='urn:schemas-microsoft-com:vml'><v:textbox><w:txbxContent><w:p>{run('April')}</w:p>"
PARAGRAPHS = [
    f'{run("in 12 da")}<w:proofErr w:type="spellStart"/><w:bookmarkStart w:id="9" w:name="a"/>'
    f'<w:bookmarkEnd w:id="9"/>{run("ys")}',
    f'{run("Kenya ")}<w:hyperlink w:anchor="a">{run("Peru")}</w:hyperlink>{run(" in ")}{field("REF a", "Table")}'
    "<w:r><w:tab/><w:t>May</w:t></w:r>",
    f'{field("HYPERLINK x", "Japan")}<w:del w:id="7" w:author="a"><w:r><w:delText>old</w:delText></w:r></w:del>',
    f"{run('Germany')}<w:r><w:pict>{BOX}</w:txbxContent></v:textbox></v:shape></w:pict></w:r>",
]


@pytest.fixture(scope="module")
def original():
    document = docx.Document()
    document.add_heading("March 3, 2021")
    paragraph = document.add_paragraph("Kenya & Peru in ")
    paragraph.add_run("12 days").bold = True
    document.add_comment(paragraph.runs, "in 3 hours")
    document.add_table(1, 2).cell(0, 1).text = "June"
    document.sections[0].header.paragraphs[0].text = "July"
    for content in PARAGRAPHS:
        document.element.body.sectPr.addprevious(parse_xml(f"<w:p {nsdecls('w')}>{content}</w:p>"))
    document.save(content := io.BytesIO())
    return content.getvalue()


def converted(content, translate_all, to="de"):
    return translate_document(content, "docx", Job("a.docx", "en", to, translate_all))


def test_every_text_is_translated_with_its_formatting(original):
    seen = []
    made = docx.Document(io.BytesIO(converted(original, lambda some: seen.extend(some) or in_capitals(some))))
    assert {"in 12 days", "April", "Japan", "in 3 hours"} <= set(map(text_of, seen))
    assert [(run.text, run.bold) for run in made.paragraphs[1].runs if run.text] == [
        ("KENYA & PERU IN ", None),
        ("12 DAYS", True),
    ]
    assert made.paragraphs[3].text == "KENYA PERU IN Table\tMAY"
    assert (made.tables[0].cell(0, 1).text, made.sections[0].header.paragraphs[0].text) == ("JUNE", "JULY")


def test_a_copy_changes_only_the_language(original):
    before, after = (zipfile.ZipFile(io.BytesIO(content)) for content in (original, converted(original, deepcopy)))
    assert [name for name in before.namelist() if before.read(name) != after.read(name)] == ["word/styles.xml"]
    assert b'w:lang w:val="de"' in after.read("word/styles.xml")


@settings(max_examples=15)
@given(st.text(), st.sampled_from(["de", "ar"]))
def test_no_output_breaks_it(original, text, to):
    assert of_docx(converted(original, writing(f"{text}</w:t>"), to)) == of_docx(original)


@pytest.mark.parametrize("model", ["trained_run", "untrained_run"])
def test_libreoffice_opens_a_models_translation(original, model, request, tmp_path):
    (tmp_path / "a.docx").write_bytes(original)
    polymt("translate", request.getfixturevalue(model), tmp_path / "a.docx", "--to", "de", "--out", tmp_path / "b.docx")
    assert of_docx((tmp_path / "b.docx").read_bytes()) == of_docx(original)
    if model == "trained_run":
        if not shutil.which("soffice"):
            pytest.skip("needs LibreOffice")
        command = [
            "soffice",
            f"-env:UserInstallation={tmp_path.as_uri()}/profile",
            "--convert-to",
            "txt:Text (encoded):UTF8",
            "b.docx",
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert "März" in (tmp_path / "b.txt").read_text()


def test_one_that_unpacks_to_gigabytes_is_refused_unread():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "")
        archive.getinfo("word/document.xml").file_size = 3 << 30
    with pytest.raises(PolymtError, match="unpacks to over 512 MB"):
        converted(content.getvalue(), deepcopy)


def test_two_languages_documents_are_paired_by_paragraph(original, tmp_path):
    corpora = [{"files": "{lang}.docx", "languages": ["en", "de"]}]
    data = prepare_files(tmp_path, {"en.docx": original, "de.docx": converted(original, in_capitals)}, corpora=corpora)
    assert {("IN 12 DAYS", "in 12 days"), ("JULY", "July")} <= set(examples_of(data.corpora[0], data.tokenizer))
    (longer := docx.Document(io.BytesIO(original))).add_paragraph("More")
    longer.save(content := io.BytesIO())
    with pytest.raises(PolymtError, match="do not correspond"):
        prepare_files(tmp_path / "b", {"en.docx": original, "de.docx": content.getvalue()}, corpora=corpora)
