"""Turn a sweep's checkpoint into a model's folder, for ``raytrack export``. ``exporting.py`` has the steps.

Weights pass through one tensor at a time, so no model is ever whole in memory. A file imports torch, transformers or
PEFT only if its kind of checkpoint needs them, and nothing here imports Ray.
"""
