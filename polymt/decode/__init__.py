"""Search, and the public `Translator`."""
