"""Runs the mixtures of many seeds, and prints a line for each."""

import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click

from tests.referee import processes, runs, verdict
from tests.referee.mixtures import Mixture, draw, draw_on_a_stack
from tests.referee.truth import truth_of

_CPUS_OF_A_RUN = 2


@dataclass(frozen=True)
class Series:
    keep: Path
    jobs: int
    deadline: float

    def failures(self, mixtures: dict[int, Mixture], variables: dict[str, str]) -> list[int]:
        with ThreadPoolExecutor(self.jobs) as pool:
            passed = list(pool.map(lambda seed: self._passes(seed, mixtures[seed], variables), mixtures))
        return [seed for seed, has_passed in zip(mixtures, passed, strict=True) if not has_passed]

    def _passes(self, seed: int, mixture: Mixture, variables: dict[str, str]) -> bool:
        folder = Path(tempfile.mkdtemp(prefix=f"seed-{seed}-", dir=self.keep))
        began = time.monotonic()
        try:
            problems = runs.referee(mixture, folder, variables, self.deadline)
        except Exception:
            problems = [f"the referee could not judge it:\n{traceback.format_exc()}"]

        if problems:
            outcome = "FAILED"
        elif verdict.cause_of_refusal(mixture):
            outcome = "refused"
        else:
            outcome = "right"
        lines = [f"{seed:3} {outcome:7} {time.monotonic() - began:4.0f} s  {mixture}"]
        if problems:
            lines += [f"      {problem}" for problem in [*problems, f"Kept in {folder}"]]
            (folder / "verdict.txt").write_text("\n".join(lines) + "\n")
        else:
            shutil.rmtree(folder, ignore_errors=True)
        click.echo("\n".join(lines))
        return not problems


def _seeds(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        try:
            seeds += range(int(first), int(last or first) + 1)
        except ValueError:
            raise click.BadParameter(f"{part!r} is neither a seed nor a range, such as 0-99") from None
    if not seeds:
        raise click.BadParameter("it names no seed")
    return seeds


@click.command(context_settings={"show_default": True})
@click.option("--seeds", default="0-99", callback=_seeds, help="Seeds and ranges, as in 0-9,42.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Where a failing run's folder stays.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Runs at once, on the shared Ray.")
@click.option("--deadline", type=float, default=runs.DEADLINE_SECONDS, help="Of a run, in seconds.")
@click.option("--stacks", is_flag=True, help="Train under DeepSpeed and FSDP2, on two ranks.")
@click.option("--list", "only_list", is_flag=True, help="Only print each seed's mixture.")
def main(seeds: list[int], keep: Path | None, jobs: int, deadline: float, stacks: bool, only_list: bool) -> None:
    """Check that `raytrack sweep` names the true winner, or refuses with the cause."""
    mixtures = {seed: draw(seed) for seed in seeds}
    if stacks:
        mixtures = {seed: draw_on_a_stack(seed) for seed in seeds}
    if only_list:
        for seed, mixture in mixtures.items():
            click.echo(f"{seed:3} {mixture}")
        return

    # This also keeps drivers from inheriting an ignored SIGINT, as a shell's background job has.
    signal.signal(signal.SIGINT, processes.leave_with_descendants)
    signal.signal(signal.SIGTERM, processes.leave_with_descendants)
    keep = keep or Path(tempfile.mkdtemp(prefix="referee-"))
    keep.mkdir(parents=True, exist_ok=True)
    sharing = {seed: mixture for seed, mixture in mixtures.items() if not mixture.own_ray}
    alone = {seed: mixture for seed, mixture in mixtures.items() if mixture.own_ray}
    began = time.monotonic()
    failed = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        variables = processes.local_environment(Path(home))
        click.echo(f"Judging the raytrack in {processes.ROOT}. First come any bare trainings that are not cached.")
        for mixture in mixtures.values():
            truth_of(mixture, variables)
        if sharing:
            with processes.shared_ray(variables, jobs * _CPUS_OF_A_RUN) as address:
                failed += Series(keep, jobs, deadline).failures(sharing, variables | {"RAY_ADDRESS": address})
        failed += Series(keep, 1, deadline).failures(alone, variables)

    minutes = (time.monotonic() - began) / 60
    click.echo(f"{len(mixtures) - len(failed)} of {len(mixtures)} mixtures passed, in {minutes:.1f} minutes.")
    if failed:
        click.echo(f"To run the others again: --seeds {','.join(map(str, sorted(failed)))}")
        sys.exit(1)


if __name__ == "__main__":
    main()
