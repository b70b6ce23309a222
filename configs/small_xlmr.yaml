# An encoder in the manner of XLM-R (Conneau et al. 2020), small enough for a laptop. It exports as RoBERTa.
run_dir: runs/small_xlmr
data: ../data_recipes/multi30k.yaml
model: {preset: tiny, decoder_layers: 0, norm: post}
train: {batch_tokens: 2048, lr: 0.002, label_smoothing: 0}
stages:
  pretrain:
    kind: train
    tasks: {mlm: 1}
    masking: {share: 0.15, whole_words: false}
    temperature: 3.3333   # the exponent 0.3
    tokens: 4_000_000
  retrieval: {kind: evaluate}
  release: {kind: export}
