"""Better training pairs, with a model's help: distilling, filtering and mining."""
