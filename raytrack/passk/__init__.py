"""Estimators, grouping and intervals for pass@k. No Ray, no torch."""
