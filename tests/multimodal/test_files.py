"""Files as users have them, into shards."""

import json

import numpy as np
import pytest
import soundfile
import transformers
import webdataset
from PIL import Image

from polymt.core.errors import UnusableFile
from polymt.data.modalities import read_file, stored_in
from polymt.data.shards.manifest import CorpusReader, PreparedData
from polymt.multimodal.image import pixels_of
from polymt.multimodal.speech import as_whisper_scales, frames_of
from tests.multimodal.conftest import picture, tones, write_table
from tests.support import polymt, refusal, saved_as


def test_frames_are_whispers(tmp_path):
    sound = (tones([0, 3, 5]) + np.random.default_rng(0).normal(0, 0.01, 9600)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", sound, 16_000, "FLOAT")
    (expected,) = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16_000, padding=False).input_features
    found = as_whisper_scales(frames_of(read_file("speech", tmp_path / "a.wav")))
    np.testing.assert_allclose(found, expected.T, atol=0.007)  # half a level


@pytest.mark.parametrize(("name", "rate"), [("a.WAV", 8000), ("a.flac", 96_000), ("a.mp3", 44_100), ("a.ogg", 22_050)])
def test_any_format_rate_and_channels_sound_alike(name, rate, tmp_path):
    soundfile.write(tmp_path / "plain.wav", tones([0, 3, 5]), 16_000)
    soundfile.write(tmp_path / name, np.column_stack([tones([0, 3, 5], rate)] * 2), rate)
    found, expected = (frames_of(read_file("speech", tmp_path / each))[[10, 30, 50]] for each in (name, "plain.wav"))
    assert found.argmax(1).tolist() == expected.argmax(1).tolist()
    np.testing.assert_allclose(found.max(1), expected.max(1), atol=2)


def test_pictures_come_upright_and_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    picture([2, 0]).save(tmp_path / "turned.jpg", exif=exif)
    picture([0, 2]).convert("CMYK").save(tmp_path / "print.jpg")
    picture([0, 2]).convert("P").save(tmp_path / "indexed.png")
    Image.new("RGBA", (5, 5)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((5, 5), 1 << 15, np.uint16)).save(tmp_path / "deep.png")
    red_and_blue = [[255, 0, 0], [0, 0, 255]]
    expected = dict.fromkeys(["turned.jpg", "print.jpg", "indexed.png"], red_and_blue)
    for name, colours in (expected | {"clear.png": [[255] * 3] * 2, "deep.png": [[128] * 3] * 2}).items():
        np.testing.assert_allclose(pixels_of(read_file("image", tmp_path / name), 32)[[0, -1], 0], colours, atol=12)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.png", "a.jpg"])
def test_a_garbled_file_is_read_or_refused_by_name(name, tmp_path):
    path, rng, refused = tmp_path / name, np.random.default_rng(0), 0
    modality = "image" if name in ("a.png", "a.jpg") else "speech"
    picture([0, 1]).save(path) if modality == "image" else soundfile.write(path, tones([1]), 16_000)
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(40):
        garbled = whole[: rng.choice([len(whole), rng.integers(60, len(whole))])].copy()
        garbled[rng.integers(60, size=3)] = rng.integers(256, size=3)
        path.write_bytes(garbled.tobytes())
        try:
            assert read_file(modality, path)
        except UnusableFile as error:
            assert name in str(error)
            refused += 1
    assert refused


def test_bad_files_are_named_and_counted_and_held_out_ones_are_known_by_content(tmp_path):
    (clips := tmp_path / "clips").mkdir()  # as in Common Voice
    sounds = {"a b%20é.wav": [0], "b.wav": [1, 2], "long.wav": [0] * 151, "test.wav": [3], "its copy.wav": [3]}
    for name, numbers in sounds.items():
        soundfile.write(clips / name, tones(numbers), 16_000)
    (clips / "text.wav").write_text("not a sound")
    names = ["a b%20é.wav", "b.wav", "long.wav", "its copy.wav", "text.wav", "gone.wav", ""]
    rows = "".join(f"{name}\tThis is clip {at}\r\n" for at, name in enumerate(names))
    (tmp_path / "train.tsv").write_text(f"\ufeffPath\tsentence\r\n{rows}")
    write_table(tmp_path / "test.csv", [["path", "sentence"], ["test.wav", "Held out"], ["lost.wav", "Lost"]])
    columns = {"audio": {"en": "path"}, "columns": {"en": "sentence"}}
    recipe = {"corpora": [{"file": "train.tsv", **columns}], "test": [{"file": "test.csv", **columns}]}
    said = polymt("prepare", saved_as(tmp_path / "r.yaml", recipe), tmp_path / "data").stderr.replace("\n", "")

    data = PreparedData.load(tmp_path / "data")
    (corpus,) = data.corpora
    assert corpus.report["dropped"] == dict.fromkeys(
        ["too_long", "held_out", "damaged_file", "missing_file", "empty"], 1
    )
    assert all(name in said for name in ("long.wav", "text.wav", "gone.wav", "lost.wav"))
    assert data.test[0].lines("en") == ["Held out"]
    stored, texts = CorpusReader(corpus, ()).read(0, 2)
    found = dict(zip(data.tokenizer.decode_all(texts.tolist()), stored_in(stored), strict=True))
    assert found == {f"This is clip {at}": read_file("speech", clips / names[at]) for at in (0, 1)}
    assert list(webdataset.WebDataset(str(corpus.folder / corpus.shards[0].file), shardshuffle=False))
    assert json.loads((data.folder / "manifest.json").read_text())["format"] == 2


def test_a_table_whose_files_are_all_elsewhere_says_where_it_looked(tmp_path):
    write_table(tmp_path / "t.csv", [["path", "en"], ["a.png", "A cat"]])
    recipe = saved_as(tmp_path / "r.yaml", {"corpora": [{"file": "t.csv", "image": "path", "languages": ["en"]}]})
    assert f"{tmp_path}/a.png is missing" in refusal("prepare", recipe, tmp_path / "data")
