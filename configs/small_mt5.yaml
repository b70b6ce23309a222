# Pretraining in the manner of mT5 (Xue et al. 2021), small enough for a laptop, and then translation.
run_dir: runs/small_mt5
data: ../data_recipes/multi30k.yaml
model: {preset: tiny, norm: pre}
train: {batch_tokens: 2048, lr: 0.004}
stages:
  pretrain:
    kind: train
    tasks: {span_corruption: 1}
    corruption: {share: 0.15, span_length: 3}
    temperature: 3.3333   # the exponent 0.3
    dropout: 0
    label_smoothing: 0
    tokens: 2_000_000
  bitext: {kind: train, tokens: 2_000_000}
  scores: {kind: evaluate}
