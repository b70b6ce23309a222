# English to German on all of Multi30k, in the shape of Transformer-Tiny (Wu et al. 2021).
extends: multi30k_en_de.yaml
run_dir: runs/tiny
data: {tokenizer: {vocab_size: 7000}}
model: {encoder_layers: 4, decoder_layers: 4}
train: {batch_tokens: 3072, weight_decay: 0.1, warmup: 0.05}
stages:
  main: null
  scores: null
  both_ways: {kind: train, tokens: 5_000_000, lr: 0.01, dropout: 0.1}
  one_way: {kind: train, directions: [en-de], tokens: 5_000_000, lr: 0.006, dropout: 0.25}
  valid: {kind: evaluate, split: valid, directions: [en-de]}
  test: {kind: evaluate, directions: [en-de]}
