# Dialogue. Each row of turns.tsv has the last turns, joined by " / ", and the reply. A long history loses its end, so
# put the newest turn first.
# Afterwards: polymt translate runs/dialogue --to en-x-reply.
run_dir: runs/dialogue
data:
  corpora: [{file: turns.tsv, columns: {en: history, en-x-reply: reply}}]
  valid: {holdout: 200}
  tokenizer: {vocab_size: 8000}
model: {preset: small, max_length: 256}
train: {batch_tokens: 2048, lr: 0.002, checkpoint_every: 200, patience: 3, result: best}
stages:
  main: {kind: train, epochs: 30}
  scores: {kind: evaluate, split: valid, search: {no_repeat_ngram: 3}}
