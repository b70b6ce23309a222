# The job that `polymt demo` runs. It generates these files, and sets run_dir and data.root.
data:
  corpora:
    - {files: {en: en-de.en, de: en-de.de}}
    - {files: {en: en-fr.en, fr: en-fr.fr}}
    - {files: {en: en-ru.en, ru: en-ru.ru}}
    - {files: {en: en-ja.en, ja: en-ja.ja}}
    - {files: {en: mono.en}}
    - {files: {de: mono.de}}
    - {files: {fr: mono.fr}}
    - {files: {ru: mono.ru}}
    - {files: {ja: mono.ja}}
  valid:
    - {name: cldr, files: {en: valid.en, de: valid.de, fr: valid.fr, ru: valid.ru, ja: valid.ja}}
  test:
    - {name: cldr, files: {en: test.en, de: test.de, fr: test.fr, ru: test.ru, ja: test.ja}}
  tokenizer: {vocab_size: 1100}
model: {encoder_layers: 2, decoder_layers: 2, width: 96, feed_forward: 192, heads: 4, dropout: 0, max_length: 64}
train: {batch_tokens: 768, lr: 0.005, warmup: 0.1, temperature: 3, log_every: 20}
stages:
  pretrain: {kind: train, tasks: {denoise: 1}, tokens: 60_000}
  bitext: {kind: train, tasks: {translate: 0.95, denoise: 0.05}, tokens: 600_000}
  before: {kind: evaluate, search: {beam: 1}}
  synthetic: {kind: backtranslate, lines: 16_000, languages: [de, fr, ru, ja]}
  final: {kind: train, tasks: {translate: 1}, tokens: 350_000, lr: 0.003}
  after: {kind: evaluate, search: {beam: 1}}
