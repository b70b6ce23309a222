"""Runs `polymt train` on pairs of MAFAND-MT, and scores its test output with stock sacreBLEU beside the published ones.

DATA has a folder for each pair, such as fr-bam/train.fr.gz, with news/LANG.gz and published/SYSTEM.FROM-TO.gz.
"""

import argparse
import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import sacrebleu
from tabulate import tabulate

from polymt.core.config.languages import canonical

FRENCH = ["fr-bam", "fr-bbj", "fr-ewe", "fr-fon", "fr-mos", "fr-wol"]


def lines(path: Path) -> list[str]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return content.decode().removesuffix("\n").split("\n")


def scores(made: list[str], references: list[str]) -> list[float]:
    assert len(made) == len(references)
    ratio = sum(map(len, made)) / sum(map(len, references))
    return [sacrebleu.corpus_chrf(made, [references]).score, sacrebleu.corpus_bleu(made, [references]).score, ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--pairs", nargs="+", default=FRENCH)
    parser.add_argument("--news", nargs="*", default=[], metavar="LANG")
    parser.add_argument("--minutes", default="120")
    given = parser.parse_args()

    polymt = [sys.executable, "-m", "polymt"]
    command = [*polymt, "train", "--out", str(given.run), "--minutes", given.minutes]
    for split, option in (("train", []), ("dev", ["--valid"]), ("test", ["--test"])):
        for pair in given.pairs:
            for code in pair.split("-"):
                command += [*option, f"{code}={given.data / pair}/{split}.{code}.gz"]
    command += [f"--mono={code}={given.data}/news/{code}.gz" for code in given.news]
    subprocess.run(command, check=True)

    table: dict[str, list[list[float]]] = {}
    for pair in given.pairs:
        folders = {"polymt": given.run / "after", "its network": given.run / f"network.{pair}"}
        test = [f"{code}={given.data / pair}/test.{code}.gz" for code in pair.split("-")]
        command = [*polymt, "evaluate", str(given.run / "main"), "--test", *test, "--out", str(folders["its network"])]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for source, to in (pair.split("-"), pair.split("-")[::-1]):
            pattern = f"translations/*/{canonical(source)}.to-{canonical(to)}.txt"
            ours = {name: next(folder.glob(pattern)) for name, folder in folders.items()}
            outputs = {name: given.data / f"published/{name}.{source}-{to}.gz" for name in ("mbart50", "m2m100")}
            references = lines(given.data / pair / f"test.{to}.gz")
            for name, path in (ours | outputs).items():
                table.setdefault(name, []).append(scores(lines(path), references))
            print(f"{source}-{to}", *(f"{name} {np.round(rows[-1], 2)}" for name, rows in table.items()), sep="  ")
    means = [[name, *np.mean(rows, 0)] for name, rows in table.items()]
    print(tabulate(means, ["mean", "chrF", "BLEU", "length"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
