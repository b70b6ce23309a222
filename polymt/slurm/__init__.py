"""Batch scripts, SLURM's commands, and a Ray cluster on a job's nodes."""
