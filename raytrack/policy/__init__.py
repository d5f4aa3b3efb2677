"""Which checkpoints to keep and which trials to stop: pure decisions, no I/O."""
