# Europarl v7 (Koehn 2005): twenty languages paired with English. Its makers know of no copyright restrictions.
# These downloads have never been run.
root: https://www.statmt.org/europarl/v7
corpora:
  - files: "{pair}.tgz::europarl-v7.{pair}.{lang}"
    each_pair: [
      bg-en, cs-en, da-en, de-en, el-en, es-en, et-en, fi-en, fr-en, hu-en, it-en, lt-en, lv-en, nl-en, pl-en, pt-en,
      ro-en, sk-en, sl-en, sv-en]
valid: {holdout: 1000}
include: [flores200.yaml]
tokenizer: {vocab_size: 64000}
