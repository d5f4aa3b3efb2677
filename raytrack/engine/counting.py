"""Pack per-prompt outcomes into the events that hold them."""

import hashlib
import zlib
from collections.abc import Mapping

import numpy as np
import orjson

from raytrack._log import logger
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.events import Counted
from raytrack.metrics.limits import MAX_BYTES
from raytrack.passk.outcomes import Outcomes


def record_outcomes(engine: Engine, key: str, found: Mapping[str, Outcomes], checkpoint: str | None = None) -> None:
    """Journal those of the trial's last report, or of a late score of its ``checkpoint``."""
    for metric, outcomes in found.items():
        ids = orjson.dumps(outcomes.prompt_ids)
        prompt_set = hashlib.sha256(ids).hexdigest()[:16]
        prompts = None if prompt_set in engine[key].prompt_sets else zlib.compress(ids, 4)
        # The low bytes of all counts come first, as the higher ones are nearly all zero.
        planes = np.concatenate([outcomes.n, outcomes.passes]).astype("<i4").view("u1").reshape(-1, 4).T
        counts = zlib.compress(planes.tobytes(), 4)
        if len(counts) + len(prompts or b"") < MAX_BYTES - 2**20:
            engine.record(key, Counted(metric, prompt_set, counts, prompts, checkpoint, outcomes.completions))
        else:
            logger.warning(
                f"The outcomes of {metric!r} exceed {MAX_BYTES >> 20} MiB, and are not kept. Shorten the ids."
            )
