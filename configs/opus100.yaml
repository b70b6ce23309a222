# The plain baseline on OPUS-100, after Zhang et al. 2020: bitext alone, with every zero-shot method off.
# It is sized for 8 GPUs, and has never been run.
run_dir: runs/opus100
data: ../data_recipes/opus100.yaml
model: {preset: base, norm: pre, dropout: 0.1}
cluster: {workers: 8, zero: 1}
train:
  {batch_tokens: 50_000, lr: 0.0007, warmup: 4000, decay: inverse_sqrt, temperature: 1, consistency: 0,
   synthetic_share: null, checkpoint_every: 5000, keep_checkpoints: 5, result: average}
stages:
  bitext: {kind: train, tasks: {translate: 1}, steps: 500_000}
  scores: {kind: evaluate, search: {beam: 4, length_penalty: 0.6}}
