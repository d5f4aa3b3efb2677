"""A GRPO sweep that runs in minutes on a laptop."""
