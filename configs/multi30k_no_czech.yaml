# A small model that has never seen Czech, for multi30k_add_czech.yaml to start from.
run_dir: runs/no_czech
data:
  root: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw
  corpora:
    - {files: {en: train.en.gz, de: train.de.gz}, lines: 1-16000}
    - {files: {en: train.en.gz, fr: train.fr.gz}, lines: 16001-27000}
  valid: [{files: "val.{lang}.gz", languages: [en, de, fr]}]
  test: [{name: flickr2016, files: "test_2016_flickr.{lang}.gz", languages: [en, de, fr]}]
  tokenizer: {vocab_size: 5000}
model: {preset: tiny, norm: pre}
train: {batch_tokens: 1536, lr: 0.005}
stages:
  bitext: {kind: train, tokens: 2_000_000}
  scores: {kind: evaluate, directions: [en-*, "*-en"]}
