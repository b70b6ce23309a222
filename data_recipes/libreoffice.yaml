# LibreOffice's help (The Document Foundation and its translators, MPL-2.0), as tools/build_libreoffice.py writes it.
root: ../data/libreoffice
corpora:
  - files: "{pair}.{lang}"
    each_pair: [en-de, en-fr, en-ja, en-ru, en-es, en-el, en-zh, en-it, en-cs, en-hu, en-nl, en-pl]
  - {name: mono, files: "mono.{lang}", each_language: [de, fr, ja, ru, es, el, zh, it, cs, hu, nl, pl]}
valid: [{name: valid, files: "valid.{lang}", languages: [en, de, fr, ja, ru, es, el, zh, it, cs, hu, nl, pl]}]
test: [{name: test, files: "test.{lang}", languages: [en, de, fr, ja, ru, es, el, zh, it, cs, hu, nl, pl]}]
tokenizer: {vocab_size: 8000}
