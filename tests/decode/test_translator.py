import pytest

from polymt import PolymtError, Translator
from tests.support import polymt, refusal


@pytest.fixture(scope="module")
def translator(trained_run):
    return Translator.load(trained_run)


def test_the_command_and_the_class_give_one_line_for_each(trained_run, translator):
    lines = ["Germany and France", "", "  ", "odd\u2028breaks\x0b</s> <2fr>", "Japan and Italy"]
    output = polymt("translate", trained_run, "--to", "DEU", stdin="\r\n".join(lines).encode("utf-8-sig")).stdout
    assert output.split("\n")[:-1] == translator.translate(lines, to="de")
    assert [bool(line) for line in output.split("\n")] == [True, False, False, True, True, False]
    assert output.startswith("Deutschland und Frankreich\n")


def test_a_line_longer_than_the_model_is_translated_in_parts(translator):
    (whole,) = translator.translate(["Germany and France! " * 30], to="de", source="en")
    (part,) = translator.translate(["Germany and France!"], to="de")
    assert whole == " ".join([part] * 30)


def test_sampling_follows_its_seed(translator):
    def drawn(seed):
        return translator.translate(["May 3, 2020"] * 20, to="fr", sample=True, temperature=1.5, seed=seed)

    assert drawn(1) == drawn(1) != drawn(2)


def test_wrong_requests_are_refused(trained_run, translator, tmp_path):
    assert "The known ones are: de, en, fr" in refusal("translate", trained_run, "--to", "ru")
    with pytest.raises(PolymtError, match="list of lines"):
        translator.translate("one line", to="de")
    with pytest.raises(PolymtError, match="only apply with `sample`"):
        translator.translate([], to="de", top_k=5)
    with pytest.raises(PolymtError, match="not a run folder"):
        Translator.load(tmp_path)
