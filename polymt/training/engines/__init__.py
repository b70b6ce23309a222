"""An engine takes one optimizer step: in plain torch, under DDP, under ZeRO, or in a pipeline."""
