# In the manner of mSLAM: one encoder is pretrained on speech and text, and then translates both.
# `python tools/build_speech.py data/speech` makes the data, from telephone prompts.
run_dir: runs/speech
data:
  root: ../data/speech
  corpora:
    - {name: transcribed, file: train.csv, audio: {en: en_path}, languages: [en]}
    - {name: translated, file: train.csv, audio: {en: en_path}, languages: [es, fr]}
    # Italian is never the target of a recording.
    - {name: text, file: train.csv, each_pair: [en-es, en-fr, en-it]}
    - {name: untranscribed.es, file: train.csv, audio: {es: es_path}}
    - {name: untranscribed.fr, file: train.csv, audio: {fr: fr_path}}
  valid: [{name: prompts, file: valid.csv, audio: {en: en_path}, languages: [en, es, fr, it]}]
  test: [{name: prompts, file: test.csv, audio: {en: en_path}, languages: [en, es, fr, it]}]
  tokenizer: {vocab_size: 800}
model: {preset: tiny, encoder_layers: 2, decoder_layers: 2, max_length: 256, speech: {layers: 2}}
train: {optimizer: muon, batch_tokens: 512, lr: 0.004, temperature: 1, checkpoint_every: 200}
stages:
  pretrain: {kind: train, tasks: {w2v_bert: 0.3, mlm: 0.2, tlm: 0.15, matching: 0.1, ctc: 0.25}, tokens: 200_000}
  translation: {kind: train, tasks: {translate: 0.8, ctc: 0.2}, tokens: 500_000}
  scores: {kind: evaluate, directions: [speech-*]}
