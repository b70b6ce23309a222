"""What a layout needs, calculated from the model's shape: memory, micro-batches, producers and a pipeline's parts."""
