import pytest

from polymt.core.config.load import config_from_values, load_config, load_site, read_config, to_yaml
from polymt.core.config.model import ModelSpec
from polymt.core.config.schema import Config
from polymt.core.config.section import current_defaults
from polymt.core.errors import PolymtError
from tests.support import ROOT

CONFIG = """\
run_dir: runs/x
data: recipes/data.yaml
train: {lr: 1e-3, noise: {mask: 0.2}}
stages:
  first: {kind: train, tasks: {denoise: 1}, tokens: 1_000_000}
  second:
    kind: train
    steps: 5
    noise: {span_length: 2}
"""
RECIPE = "corpora:\n  - {files: {EN: a.txt, no: b.txt}}\n"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/data.yaml").write_text(RECIPE)
    (tmp_path / "job.yaml").write_text(CONFIG)
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(("load", "folder"), [(load_config, "configs"), (load_site, "slurm")])
def test_every_shipped_file_loads(load, folder):
    assert [load(path) for path in (ROOT / folder).glob("*.yaml")]


def test_stages_inherit_from_train_and_numbers_and_norwegian_survive_yaml(config):
    loaded = load_config(config)
    second = loaded.stages["second"]
    assert (second.lr, second.noise.mask, second.noise.span_length) == (0.001, 0.2, 2)
    assert loaded.stages["first"].tokens == 1_000_000
    assert loaded.data.languages == ["en", "no"]


def test_paths_follow_their_file_and_overrides_the_working_folder(config, monkeypatch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load_config(config).data.root == str(tmp_path / "recipes")
    assert load_config(config).run_dir == tmp_path / "elsewhere/runs/x"
    assert load_config(config, ["data.root=2024"]).data.root == str(tmp_path / "elsewhere/2024")


def test_overrides_reach_any_entry(config):
    overrides = ["stages.first.steps=3", "train.lr=0.5", "data.corpora.0.lines=1-9", "stages.second=null"]
    loaded = load_config(config, overrides)
    assert list(loaded.stages) == ["first"]
    assert (loaded.stages["first"].total_steps, loaded.stages["first"].lr) == (3, 0.5)
    assert loaded.data.sets["corpora"][0].line_range == (1, 9)


def test_extends_merges_settings_but_replaces_tasks(config):
    child = config.parent / "recipes/child.yaml"
    child.write_text(
        "extends: ../job.yaml\nstages: {first: {tasks: {translate: 1}}}\ndata: {tokenizer: {type: unigram}}\n"
    )
    loaded = load_config(child)
    assert loaded.stages["first"].tasks == {"translate": 1}
    assert loaded.stages["first"].tokens == 1_000_000
    assert (loaded.data.tokenizer.type, loaded.data.languages) == ("unigram", ["en", "no"])


def test_a_resolved_config_loads_as_itself_and_still_follows_train(config):
    loaded, saved = load_config(config, ["stages.second.dropout_after={3: 0.5}"]), config.with_name("saved.yaml")
    saved.write_text(to_yaml(loaded.resolved()))
    assert load_config(saved) == loaded
    assert load_config(saved, ["train.lr=0.5"]).stages["second"].lr == 0.5


def test_saved_defaults_stand_in_for_todays_but_not_for_written_values(config):
    defaults = current_defaults()
    defaults["TrainStage"] |= {"label_smoothing": 0.3, "lr": 0.7}
    stage = read_config(config).check(Config, defaults).stages["first"]
    assert (stage.label_smoothing, stage.lr) == (0.3, 0.001)


@pytest.mark.parametrize(
    "encode", [lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")]
)
def test_a_config_saved_on_windows_is_the_same(config, encode):
    clean = load_config(config)
    config.write_bytes(encode(CONFIG))
    assert load_config(config) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps: 5", "stesp: 5", r"job.yaml:8: stages.second.stesp: unknown key; did you mean 'steps'"),
        ("steps: 5", "steps: five", r"job.yaml:8: stages.second.steps: .*integer"),
        ("steps: 5", "steps: 5\n    steps: 6", r"job.yaml:9: not valid YAML: .*duplicate key"),
        ("steps: 5", "lr: 1", r"job.yaml:6: stages.second: give the stage one budget"),
        ("denoise", "denoize", r"job.yaml:5: .*did you mean 'denoise'"),
        ("lr: 1e-3", "lr: .nan", r"job.yaml:3: train.lr"),
        ("second", "data", r"cannot be called 'data'"),
        ("second", "../up", r"will name a folder"),
        ("run_dir", "extends: job.yaml\nrun_dir", r"extends itself"),
    ],
)
def test_mistakes_are_named_with_file_and_line(config, old, new, message):
    config.write_text(CONFIG.replace(old, new))
    with pytest.raises(PolymtError, match=message):
        load_config(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.wrokers=2"], "cluster.wrokers=2: .*did you mean 'workers'"),
        (["stages.frist.lr=1"], "did you mean 'first'"),
        (["workers"], "KEY=VALUE"),
        (["cluster.workers=3", "cluster.pipeline_stages=2"], "multiple of pipeline_stages"),
        (["cluster={workers: 2, pipeline_stages: 2, zero: 2}"], "cannot run under ZeRO-2"),
        (["cluster={workers: 16, pipeline_stages: 16}"], "12 layers cannot fill 16"),
        (["model.heads=7"], "7 heads do not divide"),
        (["data.corpora.0.files={de: a, deu: b}"], "same language"),
        (["data.corpora.0.lines=9-1"], "not a range"),
    ],
)
def test_bad_overrides_and_layouts_are_refused(config, overrides, message):
    with pytest.raises(PolymtError, match=message):
        load_config(config, overrides)


def test_a_mistake_in_a_recipe_names_the_recipe(config):
    (config.parent / "recipes/data.yaml").write_text(RECIPE + "  - {files: {english: c.txt}}\n")
    with pytest.raises(PolymtError, match=r"data.yaml:3: .*'english' is not a language code"):
        load_config(config)


def test_aliases_cannot_blow_up(config):
    config.write_text("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12)))
    with pytest.raises(PolymtError, match="entries"):
        load_config(config)


def test_the_default_is_pre_norm_and_auto_means_what_it_did_in_a_run_that_has_begun():
    specs = [{"preset": "tiny"}, {"preset": "tiny", "norm": "auto"}, {"preset": "base", "norm": "auto"}]
    assert [ModelSpec.model_validate(spec, context={}).norm for spec in specs] == ["pre", "post", "pre"]
    with pytest.raises(ValueError, match="'pre' or 'post'"):
        ModelSpec(norm="auto")


@pytest.mark.parametrize(
    "model", [{"preset": "tiny", "dropout": 0.3}, {"init": "/a", "max_length": 256}, {"init": "/a"}]
)
def test_a_config_without_its_defaults_means_the_same(model):
    stages = {"a": {"kind": "train", "steps": 5, "lr": 0.0005, "noise": {"mask": 0.35}}, "b": {"kind": "evaluate"}}
    values = {"run_dir": "/run", "data": {"corpora": [{"files": {"en": "/a", "de": "/b"}}]}, "model": model}
    values |= {"train": {"lr": 0.01, "augment": {}, "noise": {"mask": 0.1}}, "stages": stages}
    defaults = current_defaults()
    config = config_from_values(values).check(Config, defaults)
    chosen = config.chosen(defaults)
    assert config_from_values(chosen).check(Config, defaults) == config
    assert (chosen["model"], chosen["train"]) == (model, values["train"])
    assert len(to_yaml(chosen).splitlines()) < 40 < 100 < len(to_yaml(config.resolved()).splitlines())
