# The second benchmark: twelve languages in five scripts, with 200 to 8,000 pairs each, all with English.
# `python tools/build_libreoffice.py data/libreoffice` makes the data.
run_dir: runs/libreoffice
data: ../data_recipes/libreoffice.yaml
model: {preset: tiny, encoder_layers: 3, decoder_layers: 2, dropout: 0.05, max_length: 128}
train: {optimizer: muon, batch_tokens: 2048, lr: 0.012, warmup: 0.03, checkpoint_every: 2000}
stages:
  bitext: {kind: train, tasks: {translate: 0.7, denoise: 0.3}, tokens: 3_500_000, warmup: 0.08}
  synthetic: {kind: backtranslate, directions: [en-*, "*-en"], lines: 36_000}
  # These teach the model to follow its tag between any two languages.
  crossing: {kind: backtranslate, lines: 10_000}
  mixed: {kind: train, synthetic_share: 0.5, tokens: 2_500_000, lr: 0.007}
  scores: {kind: evaluate, directions: [en-*, "*-en"]}
  zero_shot: {kind: evaluate, lines: 50, search: {beam: 1}}
