"""Each of verl's ten processes imports torch and transformers, and would spend a fifth of that collecting garbage."""

import gc

gc.set_threshold(1_000_000)
