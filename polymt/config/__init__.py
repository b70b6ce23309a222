"""The schema of configs and recipes, and how they are read."""
