# The benchmark on real text: four languages, bitext with English only, and 8M target tokens in all.
run_dir: runs/multi30k
data: ../data_recipes/multi30k.yaml
# Post-norm learns faster, and is safe here because denoising comes first.
model: {preset: tiny, norm: post, source_gain: 1, dropout: 0.1, max_length: 256}
train: {batch_tokens: 2048, lr: 0.003, warmup: 0.1, temperature: 2, log_every: 10, checkpoint_every: 500}
stages:
  # The first stage warms the rate up and hands it on, so the second needs almost no warm-up.
  pretrain: {kind: train, tasks: {denoise: 1}, tokens: 300_000, lr: 0.005, warmup: 0.7, decay: none}
  bitext: {kind: train, tasks: {translate: 0.9, denoise: 0.1}, tokens: 2_400_000, lr: 0.005, warmup: 0.03}
  synthetic: {kind: backtranslate, lines: 80_000}
  mixed: {kind: train, synthetic_share: 0.7, tokens: 1_800_000, lr: 0.004, warmup: 0.03}
  # The second round goes to the directions with little or no bitext.
  renewed: {kind: backtranslate, replaces: synthetic, lines: 160_000, directions: [cs-*, "*-cs", de-fr, fr-de]}
  steady: {kind: train, synthetic_share: 0.75, tokens: 2_000_000, lr: 0.003, warmup: 0.03, decay: none}
  # More real bitext at the end keeps the supervised directions up.
  final: {kind: train, synthetic_share: 0.55, consistency: 0.25, tokens: 1_500_000, lr: 0.0025, warmup: 0.02}
  scores: {kind: evaluate}
