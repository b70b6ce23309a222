"""Passwords and tokens reach no log and no shared file, and a checkpoint runs no code."""

import base64
import http.server
import os
import shutil
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.errors import PolymtError
from tests.support import polymt, refusal, saved_as, small_job

PASSWORD, TOKEN = "hunter2pass", "tok3nvalue"


@pytest.fixture
def guarded(toy_recipe, toy_folder, tmp_path, monkeypatch):
    """The address of a server of `text/` and `prepared/`, which wants the password."""
    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "served").mkdir()
    (folder / "text").symlink_to(toy_recipe.parent)
    (folder / "prepared").symlink_to(toy_folder)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def send_head(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}":
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}"
        server.shutdown()


def leaks(folder, *printed):
    """The files that others can read, and the output, that have a secret."""
    found = {
        str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o77
    }
    found |= {f"output {at}": (done.stdout + done.stderr).encode() for at, done in enumerate(printed)}
    return [name for name, content in found.items() if PASSWORD.encode() in content or TOKEN.encode() in content]


def test_a_run_keeps_its_urls_secrets_to_itself(guarded, tmp_path):
    files = {code: f"{guarded}/text/en-de.{code}?token={TOKEN}" for code in ("en", "de")}
    recipe = {"corpora": [{"files": files, "lines": "1-300"}], "tokenizer": {"vocab_size": 500}}
    job = small_job("", tmp_path / "run", wandb={"mode": "offline"}) | {"data": recipe}
    config, environment = saved_as(tmp_path / "job.yaml", job), os.environ | {"HOME": str(tmp_path)}
    config.chmod(0o600)
    done = [polymt("check", config), polymt("run", config, env=environment)]
    done.append(
        polymt("run", config, f"run_dir={tmp_path}/other", f"data.corpora.0.files.en={guarded}/gone", check=False)
    )
    assert "cannot download http://" in done[-1].stderr and list(tmp_path.glob("run/wandb/*/*.wandb"))
    assert leaks(tmp_path, *done) == []

    shutil.rmtree(tmp_path / "run/data")  # so that the saved config must download it again
    for download in tmp_path.glob("cache/*/en-de.*"):
        download.unlink()
    assert "already finished" in polymt("run", tmp_path / "run/config.yaml", "wandb.mode=off").stderr
    shutil.rmtree(tmp_path / "cache")  # as for someone who is given the run
    assert "already finished" in polymt("run", tmp_path / "run/config.yaml", "wandb.mode=off").stderr
    assert "without its password" in refusal("run", tmp_path / "run/config.yaml", f"run_dir={tmp_path}/new")


def test_batch_scripts_have_no_secrets_and_keep_the_environment(guarded, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(f"{guarded}/prepared", tmp_path / "run"))
    site = saved_as(tmp_path / "site.yaml", {"env": {"HF_TOKEN": TOKEN}, "setup": [f"export KEY={PASSWORD}"]})
    for path in (config, site):
        path.chmod(0o600)
    assert leaks(tmp_path, polymt("submit", config, "--site", site, "--dry-run")) == []
    assert TOKEN in (tmp_path / "run/slurm/environment.sh").read_text()
    assert "srun --export=ALL" in (tmp_path / "run/slurm/main.sbatch").read_text()
    polymt("check", tmp_path / "run/slurm/config.yaml")


@given(
    st.text("abcXYZ019-_%+/:", min_size=8, max_size=40).filter(lambda text: text[0].isalpha() and text[-1].isalnum())
)
def test_an_error_names_a_url_without_its_secret(secret):
    for url in (f"s3://id:{secret}@bucket/a", f"https://host/a.gz?lang=de&X-Amz-Signature={secret}&n=1"):
        shown = str(PolymtError(f"cannot read '{url}': 403"))
        assert secret not in shown and shown.endswith(("@bucket/a': 403", "lang=de&X-Amz-Signature=REDACTED&n=1': 403"))
    assert secret not in str(PolymtError(f"https://host/a?t={secret} https://me:1/{secret}@x@host/a"))
    assert str(PolymtError(plain := "see http://a.org:8000/a@2x.png?f=de-en.zip")) == plain


class RunsCode:
    def __reduce__(self):
        return os.getcwd, ()


def test_a_comet_checkpoint_may_hold_only_weights_and_settings(trained_run, toy_recipe, tmp_path):
    test = [f"{code}={toy_recipe.parent}/test.{code}" for code in ("en", "de")]
    command = ["evaluate", trained_run, "--test", *test, "--out", tmp_path / "out", "--comet", tmp_path / "model.ckpt"]
    torch.save({"state_dict": {"weight": torch.ones(2)}, "hyper_parameters": RunsCode()}, tmp_path / "model.ckpt")
    assert "would run posix.getcwd" in refusal(*command)
    (tmp_path / "model.ckpt").write_bytes(b"cposix\ngetcwd\n(tR.")
    assert "no checkpoint of plain tensors" in refusal(*command)
