"""What a sweep remembers between runs of the command, and what a second run may change."""
