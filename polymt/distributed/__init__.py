"""Where work is done: in this process, on Ray, or on SLURM."""
