"""Statistical and rule-based translation: word alignment, phrase tables and n-gram language models."""
