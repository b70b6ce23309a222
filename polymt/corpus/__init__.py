"""Raw files to clean examples to shards and a manifest."""
