# Telephone prompts. `python tools/build_speech.py data/speech` makes the tables.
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
