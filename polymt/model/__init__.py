"""The Transformer over packed tokens, its loss, and its files."""
