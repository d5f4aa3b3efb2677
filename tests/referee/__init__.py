"""Checks ``raytrack sweep`` from outside, against what each config of a tiny project gives when it is trained bare.

``python -m tests.referee --seeds 0-99`` runs a hundred mixtures of script, launcher, settings and one fault.

- ``mixtures.py`` draws a mixture from a seed, and ``projects.py`` writes it as a user's project, from ``scripts/``.
- ``truth.py`` trains each config without raytrack.
- ``runs.py`` runs the command, and ``evidence.py`` collects what it printed and stored.
- ``verdict.py`` compares that evidence with the truth.
"""
