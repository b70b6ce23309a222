# English and German on all of Multi30k, in about five minutes on one core. The tools that compare methods start from it.
run_dir: runs/en_de
data:
  root: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw
  corpora: [{files: {en: train.en.gz, de: train.de.gz}}]
  valid: [{name: val, files: {en: val.en.gz, de: val.de.gz}}]
  test: [{name: flickr2016, files: {en: test_2016_flickr.en.gz, de: test_2016_flickr.de.gz}}]
  tokenizer: {vocab_size: 5000}
model: {preset: tiny, encoder_layers: 2, decoder_layers: 2, dropout: 0.05}
train: {optimizer: muon, batch_tokens: 1024, lr: 0.0045, warmup: 0.15, checkpoint_every: 5000}
stages:
  main: {kind: train, tokens: 1_500_000}
  scores: {kind: evaluate, split: valid}
