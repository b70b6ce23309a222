"""Nothing of the user's is lost, a failed command leaves nothing, and errors are plain."""

import resource
import shutil
import signal
import time

import pytest

from polymt.cli import errors_as_messages
from polymt.core.files import atomic_write, write_lines
from polymt.core.stopping import stop_at_once
from polymt.data.text.lines import read_lines
from polymt.inference.documents import converter_for
from polymt.inference.documents.base import Job
from tests.support import polymt, refusal, saved_as, shared, small_job, wait_for

SHORT = ["stages.main.steps=4", "stages.after.lines=2", "--minutes", "5"]


def write_bitext(toy_recipe, folder, lines=300, stem="a"):
    for code in ("en", "de"):
        write_lines(folder / f"{stem}.{code}", list(read_lines(toy_recipe.parent / f"en-de.{code}"))[:lines])
    return [f"{code}={folder / stem}.{code}" for code in ("en", "de")]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_refused_train_leaves_no_file_and_a_second_try_deletes_none(toy_recipe, tmp_path):
    out = ["--out", tmp_path / "run", "--dry-run"]
    assert "at least 40" in refusal("train", *write_bitext(toy_recipe, tmp_path, 20), *out)
    left = files_in(tmp_path / "run")
    polymt("train", *write_bitext(toy_recipe, tmp_path / "run/data"), *out, check=False)
    assert {"data/a.en", "data/a.de"} <= files_in(tmp_path / "run") and not left


def test_train_with_other_arguments_replaces_only_what_it_made(toy_recipe, tmp_path):
    run, out = tmp_path / "run", ["--out", tmp_path / "run", "--dry-run", "--minutes", "1"]
    polymt("train", *write_bitext(toy_recipe, tmp_path), *out)
    for place in ("data/test", "held-out/de-en"):
        write_lines(run / place / "notes.txt", ["mine"])
    assert "200 pairs" in polymt("train", *write_bitext(toy_recipe, run / "data", 200), *out).stdout
    assert {"data/a.en", "data/test/notes.txt", "held-out/de-en/notes.txt"} <= files_in(run)
    own = [f"{code}={run}/held-out/de-en/test.{code}" for code in ("en", "de")]
    assert "would be deleted" in refusal("train", *own, *out)


def test_a_second_train_is_refused_for_as_long_as_the_first_works(toy_recipe, tmp_path, start):
    arguments = [*write_bitext(toy_recipe, tmp_path), *SHORT, "--out", tmp_path / "run"]
    first = start("train", *arguments)
    wait_for((tmp_path / "run/config.yaml").exists, pause=0.01)
    time.sleep(1)  # it now times the model, between two uses of the folder
    first.send_signal(signal.SIGSTOP)
    assert "is busy" in refusal("train", *arguments, "model.dropout=0.2")
    first.send_signal(signal.SIGCONT)
    assert first.wait() == 0


def test_a_moved_project_continues(toy_recipe, tmp_path):
    polymt("train", *write_bitext(toy_recipe, tmp_path / "old"), *SHORT, "--out", tmp_path / "old/run")
    (tmp_path / "old").rename(new := tmp_path / "new")
    shutil.rmtree(new / "run/after")
    arguments = [f"en={new}/a.en", f"de={new}/a.de", *SHORT, "--out", new / "run"]
    assert "main: already finished" in polymt("train", *arguments).stderr
    assert (new / "run/after/scores.json").exists() and not (tmp_path / "old").exists()
    other = write_bitext(toy_recipe, new, 200, "b")
    assert "prepared from other data" in refusal("train", *other, *SHORT, "--out", new / "run")


def test_translate_overwrites_only_when_told_to_and_never_its_glossary(trained_run, tmp_path):
    for name, line in (("a.txt", "Germany"), ("a.de", "By hand"), ("terms.csv", "Peru,Peru")):
        write_lines(tmp_path / name, [line])
    command = ["translate", trained_run, tmp_path / "a.txt", "--to", "de", "--glossary", tmp_path / "terms.csv"]
    assert "add --overwrite" in refusal(*command, "--out", tmp_path / "a.de")
    assert "an input" in refusal(*command, "--out", tmp_path / "terms.csv", "--overwrite")
    assert [(tmp_path / name).read_text() for name in ("a.de", "terms.csv")] == ["By hand\n", "Peru,Peru\n"]
    polymt(*command, "--out", tmp_path / "a.de", "--overwrite")
    assert "Deutschland" in (tmp_path / "a.de").read_text()


def test_a_catalogs_language_may_be_spelled_in_any_way():
    def converted(named, to):
        catalog = f'msgid ""\nmsgstr "Language: {named}\\n"\n\nmsgid "file"\nmsgstr "by hand"\n'
        return converter_for("po")(catalog, Job("a.po", "en", to, lambda segments: [["by model"] for _ in segments]))

    same = [("zh_CN", "zh"), ("zh", "zh-Hans"), ("sr@latin", "sr-Latn"), ("no", "nb"), ("de_AT.UTF-8@euro", "de")]
    assert [pair for pair in same if "by hand" not in converted(*pair)] == []
    assert all("by model" in converted(*pair) for pair in [("sr@latin", "sr"), ("zh_TW", "zh"), ("nn", "nb")])


def test_each_file_of_an_xliff_is_judged_by_its_own_language(trained_run, tmp_path):
    polymt("translate", trained_run, shared("cases/documents/two-files.xlf"), "--to", "de", "--out", tmp_path / "a.xlf")
    made = (tmp_path / "a.xlf").read_text()
    assert '<target state="final">Ein Köter flitzt.' in made and made.count("</target>") == 2
    polymt("translate", trained_run, shared("cases/documents/two-files.xlf"), "--to", "fr", "--out", tmp_path / "b.xlf")
    assert 'approved="yes"' not in (tmp_path / "b.xlf").read_text()


def test_a_translation_that_is_ended_leaves_no_file(trained_run, toy_recipe, tmp_path, start):
    write_lines(tmp_path / "in/a.txt", list(read_lines(toy_recipe.parent / "en-de.en")) * 30)
    process = start("translate", trained_run, tmp_path / "in/a.txt", "--to", "de", "--out", tmp_path / "out/a.txt")
    wait_for(lambda: list(tmp_path.glob("out/.partial-*")))
    process.terminate()
    assert process.wait() and not (tmp_path / "out").exists()


def test_a_signal_that_arrives_in_a_finalizer_still_stops_the_work():
    class Signals:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt), stop_at_once():
        Signals()
        wait_for(lambda: False, seconds=20)


def test_preparing_bad_text_leaves_no_file(toy_recipe, tmp_path):
    write_bitext(toy_recipe, tmp_path)
    (tmp_path / "bad.en").write_bytes(b"fine\n\xff\n")
    recipe = {"corpora": [{"files": {"en": "bad.en"}}], "test": [{"files": {"en": "a.en", "de": "a.de"}}]}
    assert "bad.en:2" in refusal("prepare", saved_as(tmp_path / "recipe.yaml", recipe), tmp_path / "out/data")
    assert not (tmp_path / "out").exists()


def test_a_url_that_cannot_be_written_to_is_refused(trained_run, toy_folder, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(toy_folder, "http://127.0.0.1:9/run"))
    assert "HTTP is only for reading" in refusal("run", config, cwd=tmp_path)
    for command in (["translate", trained_run, "--to", "de"], ["average", trained_run, trained_run]):
        assert "s3://bucket" in refusal(*command, "--out", "s3://bucket/made", cwd=tmp_path)
    assert files_in(tmp_path) == {"job.yaml"}


def test_running_out_of_memory_is_one_line(toy_recipe, tmp_path):
    for code in ("en", "de"):
        write_lines(tmp_path / code, [" ".join(map(str, range(1000)))] * 59)

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))

    assert "out of memory" in refusal("align", f"en={tmp_path}/en", f"de={tmp_path}/de", preexec_fn=limit)


def test_an_error_without_a_number_gives_its_reason(tmp_path, capsys):
    with pytest.raises(SystemExit), errors_as_messages(), atomic_write(tmp_path / "model"):
        raise OSError("Not a gzipped file")
    assert capsys.readouterr().err.endswith("failed: Not a gzipped file\n")


def test_names_with_brackets_and_stars(toy_recipe, tmp_path):
    (english, german) = write_bitext(toy_recipe, tmp_path / "[1]", stem="a[x]")
    starred = shutil.move(english[3:], tmp_path / "[*].en")
    polymt("train", f"en={starred}", german, "--out", tmp_path / "run[2]", "--dry-run", "--minutes", "1")
    (tmp_path / "recipe.yaml").write_text("corpora:\n  - files: {en: a[x].en}\n")
    assert "put it in quotes" in refusal("prepare", tmp_path / "recipe.yaml", tmp_path / "out")


def test_prepare_says_what_to_do_with_a_config(toy_folder, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "run"))
    assert f"polymt run {config} --only data" in refusal("prepare", config, tmp_path / "out")
