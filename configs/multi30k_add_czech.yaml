# Adds Czech, from 2,000 pairs, to the model of multi30k_no_czech.yaml.
run_dir: runs/add_czech
data: ../data_recipes/multi30k.yaml
model: {init: ../runs/no_czech}
train: {batch_tokens: 1024, lr: 0.003, temperature: 5}
stages:
  tune: {kind: train, tokens: 400_000, corpora: [en-cs]}
  scores: {kind: evaluate, directions: [en-*, "*-en"]}
