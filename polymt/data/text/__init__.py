"""Lines, words, the tokenizer, language identification and metrics."""
