# The benchmark on real text: four languages, bitext with English only, and 8M target tokens in all.
run_dir: runs/multi30k
data: ../data_recipes/multi30k.yaml
model: {preset: tiny, dropout: 0.1, max_length: 256}
train: {batch_tokens: 2048, lr: 0.003, warmup: 0.1, temperature: 2, log_every: 10, checkpoint_every: 500}
stages:
  pretrain: {kind: train, tasks: {denoise: 1}, tokens: 1_000_000}
  bitext: {kind: train, tasks: {translate: 0.9, denoise: 0.1}, tokens: 3_500_000}
  synthetic: {kind: backtranslate, lines: 80_000}
  final: {kind: train, tasks: {translate: 1}, tokens: 3_450_000}
  scores: {kind: evaluate}
