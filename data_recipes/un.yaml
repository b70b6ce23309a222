# The United Nations Parallel Corpus v1.0 (Ziemski et al. 2016), as OPUS packs it, in its five pairs with English.
# Its terms ask users to name the United Nations as the source. These downloads have never been run.
root: https://object.pouta.csc.fi/OPUS-UNPC/v1.0/moses
corpora:
  - files: "{pair}.txt.zip::UNPC.{pair}.{lang}"
    each_pair: [ar-en, en-es, en-fr, en-ru, en-zh]
valid: {holdout: 2000}
include: [flores200.yaml]
tokenizer: {vocab_size: 64000}
