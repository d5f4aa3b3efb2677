"""Pack per-prompt outcomes into the events that hold them. The ledger calls it with each report and late score."""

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


def record_outcomes(
    engine: Engine, trial_key: str, by_metric: Mapping[str, Outcomes], checkpoint: str | None = None
) -> None:
    """Journal the outcomes of the trial's last report, or of a late score of its ``checkpoint``."""
    for metric, outcomes in by_metric.items():
        ids = orjson.dumps(outcomes.prompt_ids)
        prompt_set = hashlib.sha256(ids).hexdigest()[:16]
        prompts = None
        if prompt_set not in engine[trial_key].prompt_sets:
            prompts = zlib.compress(ids, 4)
        counts = _packed_counts(outcomes)
        if len(counts) + len(prompts or b"") < MAX_BYTES - 2**20:
            engine.record(trial_key, Counted(metric, prompt_set, counts, prompts, checkpoint, outcomes.completions))
        else:
            logger.warning(
                f"The outcomes of {metric!r} exceed {MAX_BYTES >> 20} MiB, and are not kept. Shorten the ids."
            )


def _packed_counts(outcomes: Outcomes) -> bytes:
    """Compress the counts, with the low bytes of all of them first, as the higher ones are nearly all zero."""
    counts = np.concatenate([outcomes.n, outcomes.passes]).astype("<i4")
    byte_planes = counts.view("u1").reshape(-1, 4).T
    return zlib.compress(byte_planes.tobytes(), 4)
