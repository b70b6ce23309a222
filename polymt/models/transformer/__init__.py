"""The Transformer: MBart's with `norm: pre`, Bart's with `norm: post`, and the variants that are imported."""
