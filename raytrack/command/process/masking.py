"""The masking of secrets, which is in ``raytrack/_masking.py``."""

from raytrack._masking import *  # noqa: F403
