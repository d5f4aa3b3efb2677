"""Report from a training loop, wherever it runs: a Tune function, a Train worker, or no Ray at all."""

from raytrack.session.checkpoints import get_checkpoint
from raytrack.session.reporting import report
from raytrack.session.validation import validation_rollouts

__all__ = ["get_checkpoint", "report", "validation_rollouts"]
