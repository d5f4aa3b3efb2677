"""What a user asks of a stored sweep: to stop a trial, to add one, or to prune its checkpoints."""
