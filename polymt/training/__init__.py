"""Training: the loop, its workers and their engines, optimizers, checkpoints and logs."""
