"""One W&B run for each trial."""
