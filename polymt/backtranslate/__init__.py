"""Back-translation: real text, paired with a source that the model made for it."""
