"""Neural models over packed tokens: what all architectures share, each architecture, and models on disk."""
