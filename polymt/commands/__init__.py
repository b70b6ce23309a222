"""The bodies of the commands, apart from `run` and `prepare`, which are the pipeline."""
