"""``fit`` for Lightning's ``Trainer``, of the package ``lightning`` or ``pytorch_lightning``."""

from raytrack.integrations.lightning.fitting import fit

__all__ = ["fit"]
