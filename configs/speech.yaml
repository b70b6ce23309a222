# In the manner of mSLAM: one encoder is pretrained on speech and text, and then translates both.
run_dir: runs/speech
data: ../data_recipes/speech.yaml
model: {preset: tiny, encoder_layers: 2, decoder_layers: 2, max_length: 256, speech: {layers: 2}}
train: {optimizer: muon, batch_tokens: 512, lr: 0.004, temperature: 1, checkpoint_every: 200}
stages:
  pretrain: {kind: train, tasks: {w2v_bert: 0.3, mlm: 0.2, tlm: 0.15, matching: 0.1, ctc: 0.25}, tokens: 200_000}
  translation: {kind: train, tasks: {translate: 0.8, ctc: 0.2}, tokens: 500_000}
  scores: {kind: evaluate, directions: [speech-*]}
