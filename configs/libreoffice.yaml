# The second benchmark: twelve languages in five scripts, with 200 to 8,000 pairs each, all with English.
run_dir: runs/libreoffice
data: ../data_recipes/libreoffice.yaml
model: {preset: tiny, encoder_layers: 3, decoder_layers: 2, dropout: 0.1, max_length: 128}
train: {optimizer: muon, batch_tokens: 2048, lr: 0.008, warmup: 0.03, temperature: 2, checkpoint_every: 2000}
stages:
  bitext: {kind: train, tasks: {translate: 0.7, denoise: 0.3}, tokens: 4_000_000, warmup: 0.1}
  synthetic: {kind: backtranslate, lines: 80_000}
  mixed: {kind: train, synthetic_share: 0.6, tokens: 3_000_000, lr: 0.006}
  scores: {kind: evaluate, directions: [en-*, "*-en"]}
  zero_shot: {kind: evaluate, lines: 50, search: {beam: 1}}
