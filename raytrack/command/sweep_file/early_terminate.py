"""Where a sweep's trials are compared and where they end, from the file's ``early_terminate`` and the flags."""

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
    eta: float
    min_iter: int | None
    max_iter: int | None
    s: int


def read_rungs(
    entry: Entry | None, flags: Flags, first_rules: bool, remarks: list[str]
) -> tuple[Rungs | None, int | None]:
    """Return the rungs, if there are any, and the step at which trials end, if there is one."""
    rungs, max_steps = None, flags.max_steps
    if entry is not None:
        given = _hyperband(entry, remarks)
        if first_rules:
            first_step = first_release.first_rung(given.min_iter, given.max_iter, given.s, given.eta)
            rungs, max_steps = Rungs(given.eta, first_step=first_step), max_steps or given.max_iter
        else:
            rungs = Rungs(given.eta, _validations(entry, given))
    if flags.budget is not None:
        return rungs, max_steps

    if flags.first_rung is not None:
        if max_steps is not None and flags.first_rung >= max_steps:
            raise ValueError(f"--first-rung {flags.first_rung} must be below --max-steps, which is {max_steps}")
        if rungs is None:
            return Rungs(_USUAL_ETA, first_step=flags.first_rung), max_steps
        remarks.append("--first-rung sets the rungs, in place of those of early_terminate.")
        return Rungs(rungs.eta, first_step=flags.first_rung), max_steps

    if entry is not None and rungs is not None and max_steps is not None:
        if rungs.validations and rungs.validations[0] >= max_steps:
            raise entry.error(f"begins at validation {rungs.validations[0]}, and trials end at step {max_steps}")
        if rungs.first_step and rungs.first_step > max_steps:
            raise entry.error(f"begins at step {rungs.first_step:g}, and trials end at step {max_steps}")
    return rungs, max_steps


def _hyperband(entry: Entry, remarks: list[str]) -> _Hyperband:
    keys = entry.keys(["type", "min_iter", "max_iter", "s", "eta", "strict"], ["type"])
    keys["type"].choice("hyperband")
    if "strict" in keys and not isinstance(keys["strict"].value, bool):
        raise keys["strict"].error("must be true or false")
    if "strict" in keys and keys["strict"].value:
        remarks.append("strict changes nothing here, as each trial is ranked among all that reach its rung.")
    eta = keys["eta"].number(above=1.1) if "eta" in keys else _USUAL_ETA
    counts = {name: keys[name].count() for name in ("min_iter", "max_iter", "s") if name in keys}
    if "min_iter" in counts and "s" in counts:
        raise keys["s"].error("and min_iter both say where the first rung is. Give one of them.")
    if "min_iter" not in counts and not ("max_iter" in counts and "s" in counts):
        raise entry.error("needs min_iter, or max_iter and s")
    return _Hyperband(eta, counts.get("min_iter"), counts.get("max_iter"), counts.get("s", 0))


def _validations(entry: Entry, given: _Hyperband) -> tuple[int, ...]:
    most = given.max_iter or NO_END
    if given.min_iter is None:
        rungs, cause = rungs_under(most, given.eta, given.s), "max_iter is below eta"
    else:
        rungs, cause = rungs_from(given.min_iter, given.eta, below=most), f"min_iter is not below {most:,}"
    if not rungs:
        raise entry.error(f"has no rung, as {cause}")
    return tuple(rungs)
