# Captions in three languages, from a frozen ResNet. `python tools/build_pictures.py data/pictures` makes the data.
run_dir: runs/captions
data:
  root: ../data/pictures
  corpora: [{file: train.csv, image: path, languages: [en, de, fr]}]
  valid: [{file: valid.csv, image: path, languages: [en, de, fr]}]
  test: [{file: test.csv, image: path, languages: [en, de, fr]}]
  tokenizer: {vocab_size: 2000}
model: {preset: tiny, encoder_layers: 1, decoder_layers: 2, max_length: 64, image: {init: microsoft/resnet-18, size: 96}}
train: {optimizer: muon, batch_tokens: 1024, lr: 0.004, checkpoint_every: 100}
stages:
  captioning: {kind: train, epochs: 4, freeze: [pretrained]}
  scores: {kind: evaluate}
