"""Downloads, the shipped recipes and remote shards, on a server on loopback."""

import gzip
import hashlib
import http.server
import lzma
import os
import re
import threading
from collections import defaultdict

import pytest

from polymt.core.config.load import load_recipe
from polymt.core.errors import PolymtError
from polymt.data.prepare.folder import prepare
from polymt.data.shards import webdataset
from polymt.data.shards.manifest import CorpusReader
from polymt.data.shards.remote import open_prepared
from tests.data.formats.test_formats import as_tar, as_zip
from tests.support import ROOT, assert_same_training, examples_of, polymt, prepare_files, saved_as, small_job

TEXT = "".join(f"line number {n}\n" for n in range(200_000)).encode()
SIGNED = "/signed?key=a%2Fb%3Ac%7E"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder`. It can be told to ignore ranges, or to break off its next answers."""
    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path / "cache"))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=served.folder)

        def do_GET(self):
            path = served.folder / self.path[1:]
            if self.path == "/moved":
                self.send_response(302)
                self.send_header("Location", f"{served.url}{SIGNED}")
                return self.end_headers()
            path = served.folder / "signed" if self.path == SIGNED else path
            if not path.is_file():
                return super().do_GET()
            content, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            self.send_response(206 if wanted and served.ranges else 200)
            if wanted and served.ranges:
                self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(content)}")
                content = content[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_header("Content-Length", str(len(content)))
            if path.suffix == ".gz":
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            content = content[: served.breaks.pop(0) if served.breaks else None]
            served.sent += len(content)
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.folder, served.url = tmp_path / "served", f"http://127.0.0.1:{served.server_port}"
        served.ranges, served.breaks, served.sent = True, [], 0
        served.folder.mkdir()
        threading.Thread(target=served.serve_forever).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_is_continued_checked_and_cached(server, tmp_path, ranges):
    (server.folder / "en").write_bytes(TEXT)
    recipe = {"root": server.url, "corpora": [{"files": {"en": "en"}, "lines": "199991-"}]}
    checksums = {"en": hashlib.sha256(TEXT).hexdigest()}
    server.ranges, server.breaks = ranges, [3_000_000, 100]
    assert prepare_files(tmp_path / "a", {}, **recipe, checksums=checksums).corpora[0].examples == 10
    assert (server.sent < 1.5 * len(TEXT)) == ranges
    (server.folder / "en").unlink()
    assert prepare_files(tmp_path / "b", {}, **recipe).corpora[0].examples == 10


def test_a_download_that_comes_no_further_is_given_up(server, tmp_path):
    (server.folder / "en").write_bytes(TEXT)
    server.breaks = [10] * 100
    with pytest.raises(PolymtError, match=f"cannot download {server.url}/en"):
        prepare_files(tmp_path, {}, root=server.url, corpora=[{"files": {"en": "en"}}])


@pytest.mark.parametrize("name", ["moved", SIGNED[1:], "a.gz"])
def test_signed_addresses_and_gzip_as_an_encoding_arrive_as_they_are(server, tmp_path, name):
    (server.folder / "signed").write_text("one\n")
    (server.folder / "a.gz").write_bytes(gzip.compress(b"one\n"))
    data = prepare_files(tmp_path, {}, root=server.url, corpora=[{"files": {"en": name}}])
    assert examples_of(data.corpora[0], data.tokenizer) == [("one",)]


def test_a_wrong_checksum_or_address_is_refused_and_nothing_is_kept(server, tmp_path):
    (server.folder / "en").write_text("one\n")
    with pytest.raises(PolymtError, match="the recipe expects 00"):
        prepare_files(tmp_path, {}, root=server.url, corpora=[{"files": {"en": "en"}}], checksums={"en": "00"})
    with pytest.raises(PolymtError, match=r"cannot download .*absent"):
        prepare_files(tmp_path, {}, root=server.url, corpora=[{"files": {"en": "absent"}}])
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]


def test_a_pattern_lists_the_server(server, tmp_path):
    for name in ("a.en", "b.en", "c.de"):
        (server.folder / name).write_text(f"from {name}\n")
    data = prepare_files(tmp_path, {}, root=server.url, corpora=[{"files": {"en": "*.en"}}])
    assert examples_of(data.corpora[0], data.tokenizer) == [("from a.en",), ("from b.en",)]


def test_shards_on_a_store_train_like_local_ones_and_can_be_added_to(server, toy_recipe, toy_folder, tmp_path):
    store = (server.folder / "data").as_uri()
    polymt("prepare", toy_recipe, store, "test=[]")
    polymt("prepare", toy_recipe, store)
    assert not list((tmp_path / "cache").rglob("*.tar"))
    for name, data in (("local", toy_folder), ("remote", f"{server.url}/data")):
        polymt("run", saved_as(tmp_path / "job.yaml", small_job(data, tmp_path / name)))
    assert_same_training(tmp_path / "remote", tmp_path / "local", tolerance=0)

    corpus, shard = open_prepared(f"{server.url}/data").corpora[0], server.folder / "data/corpora/en-de/00000.tar"
    shard.write_bytes(shard.read_bytes()[:2000] + bytes(99) + shard.read_bytes()[2099:])
    webdataset._cache.clear()  # it has the blocks as they were
    with pytest.raises(PolymtError, match=f"the shard {server.url}/data/corpora/en-de/00000.tar is damaged"):
        CorpusReader(corpus, ()).read(0, corpus.examples)


# A file of each download, spelled as its publishers do.
PUBLISHED = {
    "cc25": "zh-Hans.txt.xz",
    "europarl": "de-en.tgz::europarl-v7.de-en.en",
    "flores200": "flores200_dataset.tar.gz::flores200_dataset/devtest/zho_Hans.devtest",
    "iwslt17": "DeEnItNlRo-DeEnItNlRo.zip::DeEnItNlRo-DeEnItNlRo/IWSLT17.TED.tst2010.de-it.it.xml",
    "multi30k": "test_2016_flickr.cs.gz",
    "ntrex": "newstest2019-ref.zho-CN.txt",
    "opus100": "opus-100-corpus-v1.0.tar.gz::opus-100-corpus/v1.0/zero-shot/de-fr/opus.de-fr-test.fr",
    "un": "en-zh.txt.zip::UNPC.en-zh.zh",
    "wmt14_en_de": "wmt14/test-full.tgz::test-full/newstest2014-deen-ref.de.sgm",
}


def in_layout(name, lines):
    if name.endswith((".sgm", ".xml")):
        lines = ["<doc docid='1'>", "<p>", *(f'<seg id="{n}"> {line} </seg>' for n, line in enumerate(lines)), "</doc>"]
    elif "train.tags" in name:
        lines = ["<url>http://talk</url>", "<talkid>1</talkid>", *lines, "<reviewer></reviewer>"]
    content = "".join(f"{line}\n" + "\n" * name.endswith(".xz") for line in lines).encode()
    return {"gz": gzip.compress, "xz": lzma.compress}.get(name.rpartition(".")[2], bytes)(content)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "data_recipes").glob("*.yaml")))
def test_a_shipped_recipe_prepares_a_small_download_of_its_layout(name, server, tmp_path):
    path = ROOT / f"data_recipes/{name}.yaml"
    if "corpora:" not in path.read_text():
        path = saved_as(tmp_path / "with.yaml", {"corpora": [{"files": {"en": "own"}}], "include": [str(path)]})
    values = load_recipe(path, ["checksums={}", "tokenizer={vocab_size: 700}"]).model_dump()
    values["valid"] = {"holdout": 1} if "holdout" in values["valid"] else values["valid"]
    for entry in (entry for split in ("corpora", "valid", "test") for entry in values[split] if entry != "holdout"):
        entry.update(root=server.url, lines=None)
    recipe = load_recipe(saved_as(tmp_path / "recipe.yaml", values | {"checksums": {}}))

    files = {column.file: column.language for text_set in recipe.every_set for column in text_set.columns}
    assert PUBLISHED[name] in files
    downloads = defaultdict(dict)
    for number, (file, language) in enumerate(files.items()):
        download, _, member = file.partition("::")
        downloads[download][member] = in_layout(member or download, [f"{language} {number} {n}" for n in range(4)])
    for download, members in downloads.items():
        (server.folder / download).parent.mkdir(exist_ok=True)
        pack = as_zip if download.endswith(".zip") else as_tar
        (server.folder / download).write_bytes(members.get("") or pack(members))

    data = prepare(recipe, tmp_path / "out")
    for corpus in data.corpora:
        assert corpus.report["read"] == 4
        for row in examples_of(corpus, data.tokenizer):
            assert [side.split()[0] for side in row] == corpus.languages
    assert all(len(test.lines(code)) == 4 for test in data.test for code in test.languages)


def test_a_file_that_has_changed_on_the_server_is_downloaded_again(server, tmp_path):
    def lines_in(name):
        data = prepare_files(tmp_path / name, {}, root=server.url, corpora=[{"files": {"en": "en"}}])
        return examples_of(data.corpora[0], data.tokenizer)

    for version, line in enumerate(["the old text", "the new text"]):
        (server.folder / "en").write_text(f"{line}\n")
        os.utime(server.folder / "en", (version, version))
        assert lines_in(str(version)) == [(line,)]
    sent = server.sent
    assert lines_in("unchanged") == [(line,)] and server.sent == sent
    (server.folder / "en").unlink()
    assert lines_in("out of reach") == [(line,)]
