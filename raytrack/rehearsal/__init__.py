"""``rehearse``: try a sweep's first config for a few steps, before days are spent on it."""
