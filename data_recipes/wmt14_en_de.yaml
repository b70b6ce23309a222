# WMT14 English-German (Bojar et al. 2014). Free for research; each corpus keeps the terms of its source.
# These downloads have never been run.
root: https://www.statmt.org
corpora:
  - name: europarl
    files: wmt13/training-parallel-europarl-v7.tgz::training/europarl-v7.de-en.{lang}
    languages: [en, de]
  - name: commoncrawl
    files: wmt13/training-parallel-commoncrawl.tgz::commoncrawl.de-en.{lang}
    languages: [en, de]
  - name: news-commentary
    files: wmt14/training-parallel-nc-v9.tgz::training/news-commentary-v9.de-en.{lang}
    languages: [en, de]
valid:
  - name: newstest2013
    files: wmt14/dev.tgz::dev/newstest2013.{lang}
    languages: [en, de]
test:
  - name: newstest2014
    files:
      en: wmt14/test-full.tgz::test-full/newstest2014-deen-src.en.sgm
      de: wmt14/test-full.tgz::test-full/newstest2014-deen-ref.de.sgm
tokenizer: {vocab_size: 32000}
