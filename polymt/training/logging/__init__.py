"""`metrics.jsonl`, and its copies in wandb and TensorBoard."""
