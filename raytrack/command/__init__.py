"""A program as a trial, and the sweep that a W&B sweep file describes."""
