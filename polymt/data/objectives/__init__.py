"""The training objectives, and their noise."""
