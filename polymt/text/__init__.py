"""Text: reading lines, tokenizing, splitting sentences, identifying languages and scoring."""
