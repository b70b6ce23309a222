"""Translate real documents, and check with each format's own parser that only their text has changed.

python -m tools.check_documents MODEL SOURCE TARGET OUT FILE...
"""

import subprocess
import sys
from pathlib import Path

from tests.inference.documents.structure import STRUCTURE


def main() -> None:
    model, source, target, out, *files = sys.argv[1:]
    command = ["translate", model, *files, "--from", source, "--to", target, "--beam", "1", "--out", f"{out}/"]
    subprocess.run([sys.executable, "-m", "polymt", *command], check=True)
    differing = []
    for file in map(Path, files):
        before, after = (path.read_text("utf-8-sig") for path in (file, Path(out) / file.name))
        if before == after or STRUCTURE[file.suffix](before) != STRUCTURE[file.suffix](after):
            differing.append(file.name)
    print(f"{len(files) - len(differing)} of {len(files)} are translated, and parse as before.", *differing)
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
