"""Report from a training loop, wherever it runs: a Tune function, a Train worker, or no Ray at all."""

from raytrack.session.handles import handle
from raytrack.session.reporting import get_checkpoint, load_state, report, should_save, validation_rollouts

__all__ = ["get_checkpoint", "handle", "load_state", "report", "should_save", "validation_rollouts"]
