import pytest

from polymt.core.config.languages import canonical, match_directions
from polymt.core.errors import PolymtError

SPELLINGS = {
    "de": "DE deu ger deu_Latn de_DE",
    "zh": "zho_Hans zh_CN zho-CN zh-Hans cmn",
    "zh-Hant": "zh_TW zho_Hant",
    "sr-Latn": "srp_Latn",
    "sr": "srp_Cyrl",
    "pt": "por_Latn pt_XX",
    "pt-BR": "pt_br",
    "ar": "arb_Arab ar_AR",
    "ko": "kor_Hang ko_KR",
    "ja": "jpn_Jpan ja_XX",
}


@pytest.mark.parametrize("code", SPELLINGS)
def test_spellings_of_one_language_meet_and_real_distinctions_survive(code):
    assert {canonical(spelling) for spelling in [code, *SPELLINGS[code].split()]} == {code}


def test_directions_take_wildcards_and_codes_with_hyphens():
    languages = ["en", "de", "zh-Hant"]
    assert match_directions(["zh-Hant-EN", "de-*"], languages) == {("zh-Hant", "en"), ("de", "en"), ("de", "zh-Hant")}
    with pytest.raises(PolymtError, match="'en-fr' matches nothing"):
        match_directions(["en-fr"], languages)
