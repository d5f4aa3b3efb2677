"""The parts of ``fit`` for transformers and TRL."""
