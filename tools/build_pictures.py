"""Tables of pictures for configs/captions.yaml and configs/pixels.yaml, from Debian's packages.

    python tools/build_pictures.py OUT

The pictures are Noto's emoji, and their captions are Unicode CLDR's names. An emoji and its forms with other skin
tones stay in one split.
"""

import argparse
from pathlib import Path
from xml.etree import ElementTree

import regex
from debian import unpacked
from PIL import Image, ImageDraw, ImageFont
from tables import SPLITS, split_of, write_table

LANGUAGES = ("en", "de", "fr")
FONT_SIZE, CELL = 109, (136, 128)  # of the font's only bitmaps


def names_in(share: Path, language: str) -> dict[str, str]:
    files = [share / f"unicode/cldr/common/{kind}/{language}.xml" for kind in ("annotations", "annotationsDerived")]
    found = (each for file in files for each in ElementTree.parse(file).iter("annotation"))
    return {each.attrib["cp"]: each.text for each in found if each.get("type") == "tts" and each.text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    share = unpacked(["fonts-noto-color-emoji", "unicode-cldr-core"], out / "packages")
    font = ImageFont.truetype(share / "fonts/truetype/noto/NotoColorEmoji.ttf", FONT_SIZE)
    names, tables = [names_in(share, code) for code in LANGUAGES], {split: [] for split in SPLITS}
    (out / "pictures").mkdir(exist_ok=True)
    for emoji in sorted(set.intersection(*map(set, names))):
        picture = Image.new("RGBA", CELL)
        ImageDraw.Draw(picture).text((0, 0), emoji, font=font, embedded_color=True)
        if picture.getbbox() and font.getlength(emoji) <= CELL[0]:  # the font has it, as one picture
            picture.save(out / (file := f"pictures/{emoji.encode().hex()}.png"))
            plain = regex.sub(r"\p{Emoji_Modifier}", "", emoji)
            tables[split_of(plain, 10)].append([file, *(own[emoji] for own in names)])
    for split, rows in tables.items():
        write_table(out / f"{split}.csv", ["path", *LANGUAGES], rows)


if __name__ == "__main__":
    main()
