"""The manual and the help pages say what is so."""

import re
import runpy
import shlex

import pytest
import typer

from polymt.cli import app
from polymt.cli.options import EXAMPLES
from polymt.core.config.section import Section
from polymt.core.files import write_lines
from polymt.data.text.lines import read_lines
from tests.support import ROOT, polymt

COMMANDS = {name: command for name, command in typer.main.get_command(app).commands.items() if not command.hidden}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_page_has_an_example_whose_options_exist(name):
    page = polymt(name, "--help").stdout
    assert not re.search(r"[{}]|\[\[", page.splitlines()[0])
    for example in EXAMPLES[name]:
        assert example in page
        assert set(re.findall(r"--[\w-]+", example)) <= {x for each in COMMANDS[name].params for x in each.opts}


def test_version():
    assert re.fullmatch(r"polymt \d+\.\d+\.\d+\n", polymt("--version").stdout)


def sections(base=Section):
    return {each for section in base.__subclasses__() for each in (section, *sections(section))}


def test_the_reference_is_up_to_date_and_has_every_key():
    page = (ROOT / "docs/reference.md").read_text()
    assert page == runpy.run_path(ROOT / "tools/write_reference.py")["page"](), "run tools/write_reference.py"
    keys = {key for section in sections() for key in section.model_fields} - {"kind"}
    assert not [key for key in keys if f"`{key}`" not in page and f"{key}:" not in page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_tutorials_commands_run(toy_recipe, trained_run, tmp_path):
    """With a few steps, and a small model in place of the one to download."""
    for name, own, count in (("a.en", "en-de.en", 300), ("a.de", "en-de.de", 300), ("more.de", "mono.de", 100)):
        write_lines(tmp_path / name, list(read_lines(toy_recipe.parent / own))[:count])
    write_lines(tmp_path / "words.csv", ["en,de", "otter,Fischotter"])
    write_lines(tmp_path / "new.en", ["May 3", "in 2 days"])
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if line.startswith("polymt ")]
    assert len(lines) > 7
    for line in lines:
        _, command, *arguments = shlex.split(line.replace("google-t5/t5-small", str(trained_run)), comments=True)
        arguments += ["stages.main.steps=4", "--minutes", "0.5"] * (command == "train")
        polymt(command, *arguments, cwd=tmp_path)
