"""Prepared data: WebDataset shards, and the manifest that lists them."""
