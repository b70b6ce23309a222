# IWSLT 2017's multilingual task (Cettolo et al. 2017): TED talks, CC BY-NC-ND 4.0. Only pairs with English are trained
# on, which leaves twelve directions zero-shot. This download has never been run.
root: https://huggingface.co/datasets/IWSLT/iwslt2017/resolve/main/data/2017-01-trnmted/texts/DeEnItNlRo/DeEnItNlRo
corpora:
  - files: DeEnItNlRo-DeEnItNlRo.zip::DeEnItNlRo-DeEnItNlRo/train.tags.{pair}.{lang}
    format: iwslt
    each_pair: &with_english [en-de, en-it, en-nl, en-ro]
valid:
  - files: DeEnItNlRo-DeEnItNlRo.zip::DeEnItNlRo-DeEnItNlRo/IWSLT17.TED.dev2010.{pair}.{lang}.xml
    each_pair: *with_english
test:
  - name: tst2010
    files: DeEnItNlRo-DeEnItNlRo.zip::DeEnItNlRo-DeEnItNlRo/IWSLT17.TED.tst2010.{pair}.{lang}.xml
    each_pair: [en-de, en-it, en-nl, en-ro, de-it, de-nl, de-ro, it-nl, it-ro, nl-ro]
tokenizer: {vocab_size: 32000}
