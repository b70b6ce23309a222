"""Translate real files from Debian's packages, and check each with its format's own tools.

    python -m tools.check_documents MODEL FOLDER [--to de]

It needs Debian's gettext, libxml2-utils, qttools5-dev-tools, libreoffice-writer, python3-icu and chromium. Each file
is also converted with a model that copies, and with one that writes the signs of every format's syntax.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path

import polib
import regex
import yaml

from polymt.data.text.lines import open_bytes
from polymt.inference.documents import Job, format_of, translate_document
from polymt.inference.markup import icu
from tests.inference.documents.structure import STRUCTURE, of_docx
from tests.inference.documents.support import writing
from tools.debian import unpacked

FILES = {
    "python3-django": ["../lib/python3/dist-packages/django/**/en/LC_MESSAGES/django.po"],
    "mkdocs-doc": ["doc/mkdocs/html/messages.pot", "doc/mkdocs/html/user-guide/*.html"],
    "debian-faq": ["doc/debian/FAQ/[bk]*.en.html"],
    "nodejs-doc": ["doc/nodejs/api/[qz]*.md*", "doc/nodejs/api/p[au]*.md*"],
    "docker-doc": ["doc/docker-doc/extend/*.md*"],
    "php-symfony-validator": ["php/Symfony/Component/Validator/**/*.en.xlf"],
    "redmine": ["redmine/config/locales/en.yml"],
    "ruby-devise": ["rubygems-integration/**/devise-*/config/locales/en.yml"],
    "webext-ublock-origin-firefox": ["mozilla/**/en/messages.json"],
    "r-cran-officer": ["../lib/R/site-library/officer/doc_examples/*.docx", "doc/r-cran-officer/**/*.docx*"],
}
TO_CONVERT = ["libgtk-3-common", "qttranslations5-l10n", "php-symfony-translation"]
SIGNS = "{% <q> *a_ `& 'x' \"%u\" $1 # ~ | --> \\N: [y](z) {{"
ICU = "import icu, json, sys; [icu.MessageFormat(text) for text in json.load(open(sys.argv[1]))]"


def gather(share: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for package, patterns in FILES.items():
        for number, path in enumerate(path for pattern in patterns for path in sorted(share.glob(pattern))):
            with open_bytes(path) as file:
                (folder / f"{package}-{number}-{path.name.removesuffix('.gz')}").write_bytes(file.read())
    gtk = polib.mofile(share / "locale/de/LC_MESSAGES/gtk30.mo")
    template = polib.POFile()
    for entry in gtk:  # a compiled catalog has lost its flags
        flags = ["c-format"] if regex.search(r"%[\d$l]*[sdu]", entry.msgid_plural or entry.msgid) else []
        forms = {0: "", 1: ""} if entry.msgid_plural else {}
        keys = {"msgctxt": entry.msgctxt, "msgid": entry.msgid, "msgid_plural": entry.msgid_plural}
        template.append(polib.POEntry(**keys, msgstr_plural=forms, flags=flags))
    template.save(folder / "gtk.pot")
    command = ["/usr/lib/qt5/bin/lconvert", "-drop-translations", "-source-language", "en", "-o", folder / "qt.xlf"]
    subprocess.run([*command, share / "qt5/translations/qtbase_de.qm"], check=True)
    strings = Path("/usr/lib/chromium/locales/en-US.pak").read_bytes().decode(errors="replace")
    messages = (found[0] for found in regex.finditer(r"\{\w+, *plural,(?:[^{}]|(\{(?:[^{}]|(?1))*+\}))*+\}", strings))
    (folder / "chromium-icu.json").write_text(json.dumps(list(filter(icu.parse, messages)), indent=1))


def complaint(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return done.stderr[-600:] or "it failed" if done.returncode else ""


def keys_of(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: keys_of(inner) for key, inner in value.items() if not regex.search(r"(few|many|two|zero)$", str(key))
        }
    return list(map(keys_of, value)) if isinstance(value, list) else str if isinstance(value, str) else value


def fault_of(source: Path, made: Path, schema: Path) -> str:
    if made.suffix in (".po", ".pot"):
        return complaint("msgfmt", "-c", "--use-fuzzy", "-o", "/dev/null", made)
    if made.suffix == ".xlf":
        return complaint("xmllint", "--nonet", "--noout", "--schema", schema, made)
    if made.name.endswith("-icu.json"):
        return complaint("/usr/bin/python3", "-c", ICU, made)
    if made.suffix == ".docx":
        complaint("soffice", "--convert-to", "txt", "--outdir", made.parent / "text", made)
        is_right = (made.parent / "text" / f"{made.stem}.txt").exists()
        return (
            "" if is_right and of_docx(source.read_bytes()) == of_docx(made.read_bytes()) else "its structure differs"
        )
    before, after = (path.read_text("utf-8-sig") for path in (source, made))
    if made.suffix in (".json", ".yml"):
        load = json.loads if made.suffix == ".json" else lambda text: list(yaml.safe_load(text).values())
        return "" if keys_of(load(before)) == keys_of(load(after)) else "its keys differ"
    return "" if STRUCTURE[made.suffix](before) == STRUCTURE[made.suffix](after) else "its structure differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--to", default="de")
    options = parser.parse_args()

    share = unpacked([*FILES, *TO_CONVERT], options.folder)
    gather(share, options.folder / "source")
    files, schemas = (
        sorted((options.folder / "source").iterdir()),
        next(share.glob("php/**/Translation/Resources/schemas")),
    )
    schema = schemas / "offline.xsd"
    schema.write_text(
        regex.sub(r"http://[^\"]*/xml.xsd", "xml.xsd", (schemas / "xliff-core-1.2-strict.xsd").read_text())
    )
    for name, translate_all in {"copy": deepcopy, "signs": writing(SIGNS)}.items():
        (options.folder / name).mkdir(exist_ok=True)
        for path in files:
            made = translate_document(
                path.read_bytes(), format_of(path), Job(path.name, "en", options.to, translate_all)
            )
            (options.folder / name / path.name).write_bytes(made)
    command = ["translate", options.model, *files, "--from", "en", "--to", options.to, "--beam", "1", "--overwrite"]
    subprocess.run([sys.executable, "-m", "polymt", *command, "--out", f"{options.folder}/model/"], check=True)

    faults = Counter()
    for name in ("copy", "signs", "model"):
        for path in files:
            made = options.folder / name / path.name
            is_changed = name == "copy" and path.suffix == ".md" and made.read_bytes() != path.read_bytes()
            if fault := "it has changed" if is_changed else fault_of(path, made, schema):
                faults[name] += 1
                print(f"{made}: {fault}")
        print(f"{name}: {len(files) - faults[name]} of {len(files)} pass")
    print(dict(Counter(path.suffix for path in files)))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
