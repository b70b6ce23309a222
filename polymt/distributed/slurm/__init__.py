"""Batch scripts, and a Ray cluster on a job's nodes."""
