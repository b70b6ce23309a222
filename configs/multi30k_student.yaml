# From a teacher to a small student in int8. First run multi30k_en_de.yaml, or name another `teacher`.
extends: multi30k_en_de.yaml
run_dir: runs/student
data: {tokenizer: {vocab_size: 3000}}
model: {encoder_layers: 2, decoder_layers: 1, dropout: 0}
stages:
  main: null
  scores: null
  taught: {kind: distill, teacher: ../runs/en_de, directions: [en-de]}
  student: {kind: train, corpora: [taught], tokens: 1_500_000}
  fast: {kind: evaluate, split: valid, directions: [en-de], search: {beam: 1, int8: true, shortlist: true}}
  release: {kind: export, formats: [ctranslate2], quantization: int8}
