# The second benchmark: twelve languages in five scripts, with 200 to 8,000 pairs each, all with English.
# `python tools/build_libreoffice.py data/libreoffice` makes the data, from LibreOffice's help (MPL-2.0).
run_dir: runs/libreoffice
data:
  root: ../data/libreoffice
  corpora:
    - files: "{pair}.{lang}"
      each_pair: [en-de, en-fr, en-ja, en-ru, en-es, en-el, en-zh, en-it, en-cs, en-hu, en-nl, en-pl]
    - {name: mono, files: "mono.{lang}", each_language: [de, fr, ja, ru, es, el, zh, it, cs, hu, nl, pl]}
  valid: [{name: valid, files: "valid.{lang}", languages: [en, de, fr, ja, ru, es, el, zh, it, cs, hu, nl, pl]}]
  test: [{name: test, files: "test.{lang}", languages: [en, de, fr, ja, ru, es, el, zh, it, cs, hu, nl, pl]}]
  tokenizer: {vocab_size: 8000}
model: {preset: tiny, encoder_layers: 3, decoder_layers: 2, dropout: 0.05, max_length: 128}
train: {optimizer: muon, batch_tokens: 2048, lr: 0.012, warmup: 0.03, checkpoint_every: 2000}
stages:
  bitext: {kind: train, tasks: {translate: 0.7, denoise: 0.3}, tokens: 3_500_000, warmup: 0.08}
  synthetic: {kind: backtranslate, directions: [en-*, "*-en"], lines: 36_000}
  # These teach the model to follow its tag between any two languages.
  crossing: {kind: backtranslate, lines: 10_000}
  mixed: {kind: train, synthetic_share: 0.5, tokens: 2_500_000, lr: 0.007}
  scores: {kind: evaluate, directions: [en-*, "*-en"]}
  zero_shot: {kind: evaluate, lines: 50, search: {beam: 1}}
