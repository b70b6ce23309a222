# Pretraining in the manner of mBART (Liu et al. 2020), small enough for a laptop, and then translation.
run_dir: runs/small_mbart
data: ../data_recipes/multi30k.yaml
model: {preset: tiny, norm: pre}
train: {batch_tokens: 2048, lr: 0.004}
stages:
  pretrain:
    kind: train
    tasks: {denoise: 1}
    noise: {mask: 0.35, span_length: 3.5, permute_sentences: true}
    temperature: 1.4286   # the exponent 0.7
    tokens: 2_000_000
  bitext: {kind: train, tokens: 2_000_000}
  scores: {kind: evaluate}
