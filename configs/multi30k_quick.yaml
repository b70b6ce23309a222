# The benchmark's data, with a smaller model under Muon, and no consistency loss. It takes half the time, for about 2 BLEU less.
extends: multi30k.yaml
run_dir: runs/multi30k_quick
data: {tokenizer: {vocab_size: 5000}}
model: {encoder_layers: 3, decoder_layers: 2, feed_forward: 384, norm: pre, source_gain: 6, dropout: 0.05}
train: {optimizer: muon, warmup: 0.03}
stages:
  pretrain: null
  bitext: {tasks: {translate: 0.8, denoise: 0.2}, tokens: 2_400_000, lr: 0.014, warmup: 0.08}
  synthetic: {lines: 70_000}
  mixed: {synthetic_share: 0.65, tokens: 1_600_000, lr: 0.008}
  renewed: {lines: 140_000}
  steady: null
  final: {synthetic_share: 0.65, consistency: 0, tokens: 3_000_000, lr: 0.007}
