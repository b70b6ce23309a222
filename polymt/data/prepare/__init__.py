"""Raw files to clean examples, a tokenizer, shards and a manifest."""
