# The benchmark's data and its 8M target tokens, with a wider model under Muon, and three rounds of back-translation.
run_dir: runs/multi30k_wide
data: ../data_recipes/multi30k.yaml
model: {preset: tiny, encoder_layers: 4, decoder_layers: 3, width: 192, feed_forward: 384, heads: 6}
train: {optimizer: muon, muon_scale: 0.25, batch_tokens: 3072, warmup: 0.03, weight_decay: 0.05}
stages:
  bitext: {kind: train, tasks: {translate: 0.8, denoise: 0.2}, tokens: 2_100_000, batch_tokens: 2048, lr: 0.028, warmup: 0.08, dropout: 0.05}
  synthetic: {kind: backtranslate, lines: 75_000, search: &fast {int8: true, shortlist: true}}
  mixed: {kind: train, synthetic_share: 0.7, tokens: 1_500_000, lr: 0.022}
  # The second round goes to the directions with little or no bitext.
  renewed: {kind: backtranslate, replaces: synthetic, lines: 95_000, directions: [cs-*, "*-cs", de-fr, fr-de], search: *fast}
  steady: {kind: train, synthetic_share: 0.7, tokens: 1_900_000, lr: 0.02}
  last_round: {kind: backtranslate, replaces: synthetic, lines: 115_000, search: *fast}
  final: {kind: train, synthetic_share: 0.65, tokens: 2_500_000, lr: 0.018}
  scores: {kind: evaluate}
