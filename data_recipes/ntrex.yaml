# NTREX-128 (Federmann, Kocmi and Xin 2022): 1,997 news sentences, CC BY-SA 4.0. To use it, put
# `include: [ntrex.yaml]` in a recipe. These downloads have never been run.
root: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128
test:
  - name: ntrex
    files: {
      eng: newstest2019-src.eng.txt, afr: &ref "newstest2019-ref.{lang}.txt", amh: *ref, arb: *ref, aze-Latn: *ref,
      bak: *ref, bel: *ref, bem: *ref, ben: *ref, bod: *ref, bos: *ref, bul: *ref, cat: *ref, ces: *ref,
      ckb-Arab: *ref, cym: *ref, dan: *ref, deu: *ref, div: *ref, dzo: *ref, ell: *ref, eng-GB: *ref, eng-IN: *ref,
      est: *ref, eus: *ref, ewe: *ref, fao: *ref, fas: *ref, fij: *ref, fil: *ref, fin: *ref, fra: *ref, fra-CA: *ref,
      fuc: *ref, gle: *ref, glg: *ref, guj: *ref, hau: *ref, heb: *ref, hin: *ref, hmn: *ref, hrv: *ref, hun: *ref,
      hye: *ref, ibo: *ref, ind: *ref, isl: *ref, ita: *ref, jpn: *ref, kan: *ref, kat: *ref, kaz: *ref, khm: *ref,
      kin: *ref, kir: *ref, kmr: *ref, kor: *ref, lao: *ref, lav: *ref, lit: *ref, ltz: *ref, mal: *ref, mar: *ref,
      mey: *ref, mkd: *ref, mlg: *ref, mlt: *ref, mon: *ref, mri: *ref, msa: *ref, mya: *ref, nde: *ref, nep: *ref,
      nld: *ref, nno: *ref, nob: *ref, nso: *ref, nya: *ref, orm: *ref, pan: *ref, pol: *ref, por: *ref, por-BR: *ref,
      prs: *ref, pus: *ref, ron: *ref, rus: *ref, shi: *ref, sin: *ref, slk: *ref, slv: *ref, smo: *ref,
      sna-Latn: *ref, snd-Arab: *ref, som: *ref, spa: *ref, spa-MX: *ref, sqi: *ref, srp-Cyrl: *ref, srp-Latn: *ref,
      ssw: *ref, swa: *ref, swe: *ref, tah: *ref, tam: *ref, tat: *ref, tel: *ref, tgk-Cyrl: *ref, tha: *ref,
      tir: *ref, ton: *ref, tsn: *ref, tuk: *ref, tur: *ref, uig: *ref, ukr: *ref, urd: *ref, uzb: *ref, ven: *ref,
      vie: *ref, wol: *ref, xho: *ref, yor: *ref, yue: *ref, zho-CN: *ref, zho-TW: *ref, zul: *ref }
