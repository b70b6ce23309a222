"""Everything that knows Ray or DeepSpeed."""
