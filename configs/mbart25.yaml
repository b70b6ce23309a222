# mBART25's pretraining (Liu et al. 2020) for 256 GPUs. It has never been run; `polymt check` calculates its plan.
run_dir: runs/mbart25
data: ../data_recipes/cc25.yaml
model: {preset: large, norm: pre, max_length: 512, dropout: 0.1}
cluster: {workers: 256, zero: 1}
train:
  # The paper gives "around 128K tokens per GPU". In its 2.5 weeks, 256 V100s cannot have computed 500,000 steps of
  # 33M tokens, so this is BART's batch, which the paper says it matches: 8,192 instances of 512 tokens.
  batch_tokens: 4_194_304
  temperature: 1.4286   # the exponent 0.7
  noise: {mask: 0.35, span_length: 3.5, permute_sentences: true}
  beta2: 0.98
  epsilon: 1.0e-6
  decay: linear
  # The paper gives none of these three.
  lr: 0.0003
  warmup: 10_000
  label_smoothing: 0
  checkpoint_every: 2000
stages:
  pretrain: {kind: train, tasks: {denoise: 1}, steps: 500_000, dropout_after: {250_000: 0.05, 400_000: 0}}
