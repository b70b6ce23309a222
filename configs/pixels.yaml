# A language model of pixels, as iGPT is. `python tools/build_pictures.py data/pictures` makes the data.
run_dir: runs/pixels
data:
  root: ../data/pictures
  corpora: [{file: train.csv, image: path}]
  valid: [{file: valid.csv, image: path}]
  test: [{file: test.csv, image: path}]
  tokenizer: {type: palette, vocab_size: 64, picture_size: 16}
model: {preset: tiny, encoder_layers: 0, decoder_layers: 3, max_length: 258}
train: {optimizer: muon, batch_tokens: 4096, lr: 0.006, label_smoothing: 0}
stages:
  unigram: {kind: baseline, method: ngram, order: 1}
  unigram_scores: {kind: evaluate}
  pixels: {kind: train, tasks: {lm: 1}, epochs: 2}
  scores: {kind: evaluate}
