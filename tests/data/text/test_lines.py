import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.errors import PolymtError
from polymt.data.text.lines import MAX_LINE_CHARACTERS, decode_lines, read_lines, side_by_side

LINES = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff") | st.sampled_from("\x0b\x0c\x85\u2028"))
)


@given(LINES, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_only_lf_ends_a_line_however_the_file_was_saved(lines, end, encoding):
    content = "".join(line + end for line in lines).encode(encoding)
    assert list(decode_lines(io.BytesIO(content), "file")) == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 5000 + "Grüße\n".encode("latin-1"), "a.txt:5001: this is not UTF-8"),
        ("a.txt", "one\ntwo\n".encode("utf-16-le"), "a.txt:1: this is not UTF-8"),
        ("a.txt", b"one\rtwo\r", "a.txt:1: the lines end in CR alone"),
        ("a.txt", b"ok\n" + b"x" * (MAX_LINE_CHARACTERS + 1), "a.txt:2: the line has over"),
        ("a.GZ", gzip.compress(b"line\n" * 1000)[:-12], "cut short"),
        ("a.gz", b"not gzip", "a.gz:1: .*damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_named_with_their_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PolymtError, match=message):
        list(read_lines(tmp_path / name))


def read_aligned(paths):
    return side_by_side(list(map(str, paths)), list(map(read_lines, paths)))


def test_blank_lines_at_the_end_are_no_misalignment_but_text_is(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    a.write_text("1\n2")
    b.write_text("1\n2\n\n \n")
    assert list(read_aligned([a, b])) == [("1", "1"), ("2", "2")]
    b.write_text("1\n2\n\n4\n")
    with pytest.raises(PolymtError, match=f"{a} has 2, {b} has 4"):
        list(read_aligned([a, b]))
