"""Runs and their stages, and the work behind the other commands."""
