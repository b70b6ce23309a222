"""Scoring a model in every direction of its test sets."""
