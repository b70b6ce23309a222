"""Models over packed tokens: what all architectures share, and a folder for each."""
