"""The schema of configs, recipes and site files, and errors that name the file and line."""
