"""Bring a sweep from Ray's stale snapshot up to its journals, under the settings of the resume."""
