"""An evaluation's translations, scores and report, and comparisons among them."""
