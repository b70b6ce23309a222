# Teach NLLB-200 a language that it lacks, on one GPU of 24 GB. Upper Sorbian (hsb) is the example: put in your own code
# and files. NLLB's weights are CC BY-NC 4.0. This has never been run on a GPU, or on the real weights.
run_dir: runs/nllb_new_language
data:
  root: ../corpus
  corpora:
    - {files: {en: train.en, hsb: train.hsb}}
  valid: {holdout: 500}
  test:
    - {files: {en: test.en, hsb: test.hsb}}
  # Keeps only the pieces and tags of the corpora's languages. Add some text in any other that you want to keep.
  tokenizer: {trim: true}
model: {init: facebook/nllb-200-distilled-600M, dropout: 0.2, max_length: 200}
train: {batch_tokens: 4096, lr: 0.0001, warmup: 0.05, checkpoint_every: 500, result: best}
stages:
  before: {kind: evaluate}
  tune: {kind: train, steps: 5000}
  after: {kind: evaluate}
  release: {kind: export, formats: [hf]}
