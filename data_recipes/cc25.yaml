# CC-100 (Conneau et al. 2020; Wenzek et al. 2020) in mBART's 25 languages. It is web text from Common Crawl, whose
# terms of use apply. These downloads have never been run.
root: https://data.statmt.org/cc-100
corpora:
  - files: "{lang}.txt.xz"
    documents: blank_lines
    each_language: [ar, cs, de, en, es, et, fi, fr, gu, hi, it, ja, kk, ko, lt, lv, my, ne, nl, ro, ru, si, tr, vi, zh-Hans]
valid: {holdout: 200}
tokenizer: {type: unigram, vocab_size: 250000, sample_lines: 20_000_000}
