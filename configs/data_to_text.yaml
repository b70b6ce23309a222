# Data to text. Each row of records.csv has a record, such as "name: Aromi | food: Thai", and its description.
# Afterwards: polymt translate runs/data_to_text --to en-x-description.
run_dir: runs/data_to_text
data:
  corpora: [{file: records.csv, columns: {en: record, en-x-description: description}}]
  valid: {holdout: 200}
  tokenizer: {vocab_size: 8000}
model: {preset: small, max_length: 128}
train: {batch_tokens: 2048, lr: 0.002, checkpoint_every: 200, patience: 3, result: best}
stages:
  main: {kind: train, epochs: 30}
  scores: {kind: evaluate, split: valid, search: {no_repeat_ngram: 3}}
