"""Spans, summaries and remaining time. Uses torch only where a GPU is timed."""
