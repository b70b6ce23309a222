# Summarising. Each line of articles.jsonl is like {"article": "...", "summary": "..."}.
# Afterwards: polymt translate runs/summaries --to en-x-summary.
run_dir: runs/summaries
data:
  corpora: [{file: articles.jsonl, columns: {en: article, en-x-summary: summary}}]
  valid: {holdout: 200}
  tokenizer: {vocab_size: 8000}
model: {preset: small, max_length: 512}
train: {batch_tokens: 2048, lr: 0.002, checkpoint_every: 200, patience: 3, result: best}
stages:
  main: {kind: train, epochs: 30}
  scores: {kind: evaluate, split: valid, search: {no_repeat_ngram: 3}}
