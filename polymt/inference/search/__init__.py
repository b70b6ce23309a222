"""Token ids to translated token ids."""
