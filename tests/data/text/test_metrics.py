import json
import subprocess
import sys

import pytest

from polymt.core.config.languages import canonical
from polymt.data.text.identify import off_target_percent
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import sacrebleu_metric, score
from tests.support import polymt, refusal, shared


@pytest.mark.parametrize(
    ("code", "file", "pair"),
    [("DE", "deu", "en-de"), ("zho_Hans", "zho-CN", "en-zh"), ("jpn_Jpan", "jpn", "en-ja"), ("kor", "kor", "en-ko")],
)
def test_score_equals_sacrebleus_command_with_two_references(tmp_path, code, file, pair):
    lines = list(read_lines(shared(f"data/ntrex/newstest2019.{file}.txt.gz")))[:60]
    files = {"hyp": [x[: len(x) * 2 // 3] for x in lines], "ref1": lines, "ref2": [x[5:-9].strip() or x for x in lines]}
    for name, content in files.items():
        (tmp_path / name).write_text("\n".join(content) + "\n")
    ours = json.loads(polymt("score", *files, "--lang", code, "--json", cwd=tmp_path).stdout)
    options = f"ref1 ref2 -i hyp -l {pair} -m bleu chrf --chrf-word-order 2 -w 4 -f json".split()
    bleu, chrf = json.loads(subprocess.check_output([sys.executable, "-m", "sacrebleu", *options], cwd=tmp_path))
    assert (ours["bleu"], ours["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-3)
    assert (ours["bleu_signature"], ours["chrf_signature"]) == (bleu["signature"], chrf["signature"])


def test_score_refuses_unequal_files(tmp_path):
    (tmp_path / "hyp").write_text("a\nb\n")
    (tmp_path / "ref").write_text("a\n")
    assert "hyp has 2, ref has 1" in refusal("score", "hyp", "ref", "--lang", "en", cwd=tmp_path)


def test_off_target_counts_other_languages_and_is_blank_for_unknown_ones():
    lines = ["Der Hund schläft unter dem Tisch."] * 3 + ["The dog is sleeping under the table.", "1234"]
    assert off_target_percent(lines, "de", among=["en", "fr"]) == 25
    assert off_target_percent(lines, "qaa") is None


def test_japanese_without_kana_is_told_from_chinese_by_its_code():
    signatures = [score(["東京大学"], [["東京大学"]], canonical(code)).bleu_signature for code in ("ja_XX", "zho_Hans")]
    assert "tok:ja-mecab" in signatures[0] and "tok:zh" in signatures[1]


def test_papinenis_example():
    hypothesis = "It is a guide to action which ensures that the military always obeys the commands of the party"
    references = [
        ["It is a guide to action that ensures that the military will forever heed Party commands"],
        [
            "It is the guiding principle which guarantees the military forces always being "
            "under the command of the Party"
        ],
        ["It is the practical guide for the army always to heed the directions of the party"],
    ]
    found = sacrebleu_metric("bleu", "en", references[0]).corpus_score([hypothesis], references)
    assert (found.counts, found.totals) == ([17, 10, 7, 4], [18, 17, 16, 15])
    assert score([hypothesis], references, "en").bleu == pytest.approx(50.46, abs=0.005)
