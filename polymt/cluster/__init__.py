"""Everything that knows Ray, DeepSpeed or SLURM."""
