"""Work out where a sweep's trials are compared and where they end, for ``reading.py``.

Both come from the file's ``early_terminate`` and from the flags.
"""

from dataclasses import dataclass

from raytrack.command.sweep_file import first_release
from raytrack.command.sweep_file.entries import Entry
from raytrack.command.sweep_file.flags import Flags
from raytrack.scheduling.ladder import NO_END, rungs_from, rungs_under

_USUAL_ETA = 3


@dataclass(frozen=True)
class Rungs:
    """One trial in ``eta`` goes on from each rung. The rungs count ``validations``, or else begin at ``first_step``."""

    eta: float
    validations: tuple[int, ...] = ()
    first_step: float | None = None


@dataclass(frozen=True)
class _Hyperband:
    """The numbers under ``early_terminate``, by W&B's names."""

    eta: float
    min_iter: int | None
    max_iter: int | None
    s: int


def read_rungs(
    entry: Entry | None, flags: Flags, first_rules: bool, remarks: list[str]
) -> tuple[Rungs | None, int | None]:
    """Return the rungs, if there are any, and the step at which trials end, if there is one.

    ``entry`` is the file's ``early_terminate``. What the user should be told is added to ``remarks``.
    """
    rungs = None
    max_steps = flags.max_steps
    if entry is not None:
        hyperband = _read_hyperband(entry, remarks)
        if first_rules:
            first_step = first_release.first_rung(hyperband.min_iter, hyperband.max_iter, hyperband.s, hyperband.eta)
            rungs = Rungs(hyperband.eta, first_step=first_step)
            max_steps = max_steps or hyperband.max_iter
        else:
            rungs = Rungs(hyperband.eta, _validations(entry, hyperband))

    if flags.budget is not None:  # The plan will set rungs of its own, so these need not fit.
        return rungs, max_steps
    if flags.first_rung is not None:
        return _from_first_rung(flags.first_rung, rungs, max_steps, remarks), max_steps
    if entry is not None and rungs is not None and max_steps is not None:
        _refuse_late_rungs(entry, rungs, max_steps)
    return rungs, max_steps


def _from_first_rung(first_rung: int, in_file: Rungs | None, max_steps: int | None, remarks: list[str]) -> Rungs:
    """Make the rungs that ``--first-rung`` asks for. Of the file's rungs, only ``eta`` stays."""
    if max_steps is not None and first_rung >= max_steps:
        raise ValueError(f"--first-rung {first_rung} must be below --max-steps, which is {max_steps}")
    if in_file is None:
        return Rungs(_USUAL_ETA, first_step=first_rung)
    remarks.append("--first-rung sets the rungs, in place of those of early_terminate.")
    return Rungs(in_file.eta, first_step=first_rung)


def _refuse_late_rungs(entry: Entry, rungs: Rungs, max_steps: int) -> None:
    if rungs.validations and rungs.validations[0] >= max_steps:
        raise entry.error(f"begins at validation {rungs.validations[0]}, and trials end at step {max_steps}")
    if rungs.first_step and rungs.first_step > max_steps:
        raise entry.error(f"begins at step {rungs.first_step:g}, and trials end at step {max_steps}")


def _read_hyperband(entry: Entry, remarks: list[str]) -> _Hyperband:
    keys = entry.keys(known=["type", "min_iter", "max_iter", "s", "eta", "strict"], needed=["type"])
    keys["type"].choice("hyperband")
    if "strict" in keys:
        strict = keys["strict"].value
        if not isinstance(strict, bool):
            raise keys["strict"].error("must be true or false")
        if strict:
            remarks.append("strict changes nothing here, as each trial is ranked among all that reach its rung.")

    eta: float = _USUAL_ETA
    if "eta" in keys:
        eta = keys["eta"].number(above=1.1)
    counts = {name: keys[name].count() for name in ("min_iter", "max_iter", "s") if name in keys}
    if "min_iter" in counts and "s" in counts:
        raise keys["s"].error("and min_iter both say where the first rung is. Give one of them.")
    if "min_iter" not in counts and not ("max_iter" in counts and "s" in counts):
        raise entry.error("needs min_iter, or max_iter and s")
    return _Hyperband(eta, counts.get("min_iter"), counts.get("max_iter"), counts.get("s", 0))


def _validations(entry: Entry, hyperband: _Hyperband) -> tuple[int, ...]:
    """List the rungs as W&B counts them: by how often the metric has been logged."""
    end = hyperband.max_iter or NO_END
    if hyperband.min_iter is None:
        rungs = rungs_under(end, hyperband.eta, hyperband.s)
        if not rungs:
            raise entry.error("has no rung, as max_iter is below eta")
    else:
        rungs = rungs_from(hyperband.min_iter, hyperband.eta, below=end)
        if not rungs:
            raise entry.error(f"has no rung, as min_iter is not below {end:,}")
    return tuple(rungs)
