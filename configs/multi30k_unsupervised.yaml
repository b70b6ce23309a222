# Czech with no bitext at all. Its text comes from lines that no other language uses, so no sentence has a counterpart.
run_dir: runs/unsupervised
data:
  root: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw
  corpora:
    - {files: {en: train.en.gz, de: train.de.gz}, lines: 1-16000}
    - {files: {en: train.en.gz, fr: train.fr.gz}, lines: 16001-19000}
    - {name: english, files: {en: train.en.gz}, lines: 1-19000}
    - {name: czech, files: {cs: train.cs.gz}, lines: 19001-29000}
  valid: [{files: "val.{lang}.gz", languages: [en, de, fr, cs]}]
  test: [{name: flickr2016, files: "test_2016_flickr.{lang}.gz", languages: [en, de, fr, cs]}]
  tokenizer: {vocab_size: 4000}
model: {preset: tiny, norm: pre}
train: {batch_tokens: 768, lr: 0.004, checkpoint_every: 5000}
stages:
  bitext: {kind: train, tasks: {translate: 0.6, denoise: 0.4}, languages: [en, de, cs], tokens: 700_000, warmup: 0.2}
  synthetic:
    {kind: backtranslate, corpora: [english, czech], directions: [en-cs, cs-en], lines: 4000, rounds: 4, temperature: 10,
     search: {no_repeat_ngram: 2}}
  final:
    {kind: train, tasks: {translate: 0.8, denoise: 0.2}, languages: [en, de, cs], synthetic_share: 0.75, tokens: 100_000,
     lr: 0.002, decay: none}
  scores: {kind: evaluate, directions: [en-cs, cs-en]}
