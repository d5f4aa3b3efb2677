"""The callbacks, schedulers and evaluators that plug into Ray Tune."""
