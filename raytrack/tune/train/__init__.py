"""Ray Train workers as a Tune trial."""
