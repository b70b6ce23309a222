# From a teacher to a small student in int8. First run multi30k_tiny.yaml, or name another run in all three places.
run_dir: runs/student
data: ../runs/tiny/data
# The student starts as the teacher, with only the first layer of its decoder.
model: {init: ../runs/tiny, decoder_layers: 1}
train: {optimizer: muon, batch_tokens: 2048, lr: 0.005, warmup: 0.05, weight_decay: 0.1, checkpoint_every: 5000}
stages:
  taught: {kind: distill, teacher: ../runs/tiny, directions: [en-de]}
  student: {kind: train, corpora: [taught], tokens: 2_800_000}
  fast: {kind: evaluate, split: valid, directions: [en-de], search: {beam: 1, int8: true, shortlist: true}}
  release: {kind: export, formats: [ctranslate2], quantization: int8}
