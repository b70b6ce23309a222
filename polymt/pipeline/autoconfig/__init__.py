"""`polymt train`: from a user's files to a config, and on to a model."""
