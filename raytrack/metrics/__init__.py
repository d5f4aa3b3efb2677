"""Naming, checking and storing reported values. No Ray, no torch."""
