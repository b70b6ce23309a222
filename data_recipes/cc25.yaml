# CC-100 (Conneau et al. 2020; Wenzek et al. 2020) in mBART's 25 languages. It is web text from Common Crawl, whose
# terms of use apply. These downloads have never been run.
root: https://data.statmt.org/cc-100
corpora:
  - {files: {ar: ar.txt.xz}}
  - {files: {cs: cs.txt.xz}}
  - {files: {de: de.txt.xz}}
  - {files: {en: en.txt.xz}}
  - {files: {es: es.txt.xz}}
  - {files: {et: et.txt.xz}}
  - {files: {fi: fi.txt.xz}}
  - {files: {fr: fr.txt.xz}}
  - {files: {gu: gu.txt.xz}}
  - {files: {hi: hi.txt.xz}}
  - {files: {it: it.txt.xz}}
  - {files: {ja: ja.txt.xz}}
  - {files: {kk: kk.txt.xz}}
  - {files: {ko: ko.txt.xz}}
  - {files: {lt: lt.txt.xz}}
  - {files: {lv: lv.txt.xz}}
  - {files: {my: my.txt.xz}}
  - {files: {ne: ne.txt.xz}}
  - {files: {nl: nl.txt.xz}}
  - {files: {ro: ro.txt.xz}}
  - {files: {ru: ru.txt.xz}}
  - {files: {si: si.txt.xz}}
  - {files: {tr: tr.txt.xz}}
  - {files: {vi: vi.txt.xz}}
  - {files: {zh-Hans: zh-Hans.txt.xz}}
valid: {holdout: 200}
tokenizer: {type: unigram, vocab_size: 250000, sample_lines: 20_000_000}
