"""Training: the loop, the plain engine, schedules, checkpoints and logs."""
