# OPUS-100 (Zhang et al. 2020): 99 languages paired with English, as published, so without cleaning. It has no licence
# of its own; those of the OPUS corpora that it samples apply. This download has never been run.
root: https://object.pouta.csc.fi/OPUS-100/v1.0
corpora:
  - files: opus-100-corpus-v1.0.tar.gz::opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-train.{lang}
    clean: false
    each_pair: [
      af-en, am-en, an-en, ar-en, as-en, az-en, be-en, bg-en, bn-en, br-en, bs-en, ca-en, cs-en, cy-en, da-en, de-en,
      dz-en, el-en, en-eo, en-es, en-et, en-eu, en-fa, en-fi, en-fr, en-fy, en-ga, en-gd, en-gl, en-gu, en-ha, en-he,
      en-hi, en-hr, en-hu, en-hy, en-id, en-ig, en-is, en-it, en-ja, en-ka, en-kk, en-km, en-kn, en-ko, en-ku, en-ky,
      en-li, en-lt, en-lv, en-mg, en-mk, en-ml, en-mn, en-mr, en-ms, en-mt, en-my, en-nb, en-ne, en-nl, en-nn, en-no,
      en-oc, en-or, en-pa, en-pl, en-ps, en-pt, en-ro, en-ru, en-rw, en-se, en-sh, en-si, en-sk, en-sl, en-sq, en-sr,
      en-sv, en-ta, en-te, en-tg, en-th, en-tk, en-tr, en-tt, en-ug, en-uk, en-ur, en-uz, en-vi, en-wa, en-xh, en-yi,
      en-yo, en-zh, en-zu]
valid:
  - files: opus-100-corpus-v1.0.tar.gz::opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-dev.{lang}
    # Five pairs have no validation or test set.
    each_pair: &held_out [
      af-en, am-en, ar-en, as-en, az-en, be-en, bg-en, bn-en, br-en, bs-en, ca-en, cs-en, cy-en, da-en, de-en, el-en,
      en-eo, en-es, en-et, en-eu, en-fa, en-fi, en-fr, en-fy, en-ga, en-gd, en-gl, en-gu, en-ha, en-he, en-hi, en-hr,
      en-hu, en-id, en-ig, en-is, en-it, en-ja, en-ka, en-kk, en-km, en-kn, en-ko, en-ku, en-ky, en-li, en-lt, en-lv,
      en-mg, en-mk, en-ml, en-mr, en-ms, en-mt, en-my, en-nb, en-ne, en-nl, en-nn, en-no, en-oc, en-or, en-pa, en-pl,
      en-ps, en-pt, en-ro, en-ru, en-rw, en-se, en-sh, en-si, en-sk, en-sl, en-sq, en-sr, en-sv, en-ta, en-te, en-tg,
      en-th, en-tk, en-tr, en-tt, en-ug, en-uk, en-ur, en-uz, en-vi, en-wa, en-xh, en-yi, en-zh, en-zu]
test:
  - name: supervised
    files: opus-100-corpus-v1.0.tar.gz::opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-test.{lang}
    each_pair: *held_out
  - name: zero-shot
    files: opus-100-corpus-v1.0.tar.gz::opus-100-corpus/v1.0/zero-shot/{pair}/opus.{pair}-test.{lang}
    each_pair: [
      ar-de, ar-fr, ar-nl, ar-ru, ar-zh, de-fr, de-nl, de-ru, de-zh, fr-nl, fr-ru, fr-zh, nl-ru, nl-zh, ru-zh]
tokenizer: {vocab_size: 64000}
