# From a teacher to a small student in int8. First run multi30k_tiny.yaml, or name another `teacher`.
extends: multi30k_en_de.yaml
run_dir: runs/student
model: {encoder_layers: 3, decoder_layers: 1, dropout: 0}
train: {batch_tokens: 2048, lr: 0.012, warmup: 0.08}
stages:
  main: null
  scores: null
  taught: {kind: distill, teacher: ../runs/tiny, directions: [en-de]}
  student: {kind: train, corpora: [taught], tokens: 2_200_000}
  fast: {kind: evaluate, split: valid, directions: [en-de], search: {beam: 1, int8: true, shortlist: true}}
  release: {kind: export, formats: [ctranslate2], quantization: int8}
