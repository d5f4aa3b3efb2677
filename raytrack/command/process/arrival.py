"""Check that a trial's swept values reach its program.

A script may derive its settings from a value in any way, so raytrack never expects to find the value itself. It expects
trials that should differ to do so. Each trial stores checksums of what its program got, and compares them with others'.
"""

import json
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytrack.command.process.spelling import as_json
from raytrack.inside.notes import Joined
from raytrack.inside.process import checksum
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

VOID = "void.txt"  # In a sweep whose stored trials did not train what their configs say.
_FOLDER = "arrivals"
_MOST_COMPARED = 16
_SHELLS = re.compile(r"\b(ba|da|z|k)?sh\b")
_USES_ARGUMENTS = re.compile(
    r"\$\{?[@*#1-9]|\$\{!|\bgetopts\b|\bfor \w+\s*(;|\n|do\b)|BASH_ARGV|^\s*(source|\.) ", re.M
)
# Launchers and libraries set these anew in each run.
_OF_LAUNCHERS = ("TORCH", "MASTER_", "PET_", "CUDA_VISIBLE_DEVICES")
_INCIDENTAL = (*_OF_LAUNCHERS, "WANDB_SERVICE", "KMP_", "__KMP", "OMP_", "RAY_", "_", "OLDPWD", "SHLVL")


@dataclass
class Arrival:
    """What one trial was to get, and what it got. The values are checksums, as they may be secrets."""

    trial_id: str
    config: dict[str, int]
    inputs: int | None  # The program's words, environment and files. None if it reads ``wandb.config``.
    settings: dict[str, int]  # Its trainer's, where raytrack sees one.


def of_trial(trial_id: str, config: dict[str, Any], settings: dict[str, Any], inputs: int | None) -> Arrival:
    return Arrival(trial_id, _checksums(_dotted(config, settings)), inputs, _checksums(settings))


def inputs_of(joined: Joined, given: dict[str, str], scratch: Path) -> int:
    """A checksum of what a process got beyond the variables that the trial had ``given`` to the command."""
    words = [word.replace(str(scratch), "") for word in joined.words]
    variables = {
        name: value
        for name, value in joined.environment.items()
        if not name.startswith(_INCIDENTAL) and (name not in given or checksum(given[name]) != value)
    }
    return checksum(json.dumps([words, variables, joined.files], sort_keys=True))


def lost_between(this: Arrival, other: Arrival) -> list[str]:
    """The parameters in which two trials should differ, and do not."""
    differing = [name for name, value in this.config.items() if other.config.get(name, value) != value]
    if this.inputs is not None and (this.inputs, this.settings) == (other.inputs, other.settings):
        return differing
    # A seed may serve the script alone, and leave the trainer's own seed as it is.
    named = [name for name in differing if name in this.settings and name in other.settings and "seed" not in name]
    arrived = {name for name in named if all(trial.settings[name] == trial.config[name] for trial in (this, other))}
    changed = {name for name, value in this.settings.items() if other.settings.get(name) != value}
    if changed - arrived:  # The script may have derived these from the rest.
        return []
    return [name for name in named if name not in arrived]


def script_that_ignores_arguments(words: list[str], folder: str) -> str | None:
    """Name the shell script that the command runs, if its text shows that it never uses its arguments."""
    for at, word in enumerate(words):
        if at and words[at - 1] == "-c" and _SHELLS.fullmatch(Path(words[at - 2]).name):
            return None if _USES_ARGUMENTS.search(word) or "$0" in word else "The shell's -c command"
        if word.startswith("-") or not _is_file(Path(folder, word)):
            continue
        with Path(folder, word).open(errors="replace") as file:
            text = file.read(2**20)
        if word.endswith(".sh") or (text.startswith("#!") and _SHELLS.search(text.partition("\n")[0])):
            code = re.sub(r"(^|\s)#.*", "", text)
            return None if _USES_ARGUMENTS.search(code) else word
        if word.endswith(".py"):
            return None
    return None


class Arrivals:
    """Those of a sweep's trials, in its storage."""

    def __init__(self, experiment: Folder) -> None:
        self._sweep = experiment / SWEEP
        self._folder = self._sweep / _FOLDER

    def store(self, arrival: Arrival) -> None:
        self._folder.create()
        self._folder.write(f"{arrival.trial_id}.json", json.dumps(asdict(arrival)).encode())

    def others(self, trial_id: str) -> list[Arrival]:
        """A few are enough: a value that is lost is lost in the first trials too."""
        names = [name for name in self._folder.files() if name.endswith(".json") and name != f"{trial_id}.json"]
        found = []
        for name in names[:_MOST_COMPARED]:
            with suppress(ValueError):  # On Azure a file is empty while it is being written.
                found.append(Arrival(**json.loads(self._folder.read(name))))
        return found

    def void_sweep(self, reason: str) -> None:
        self._sweep.write(VOID, reason.encode())


def _dotted(config: dict[str, Any], whole: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By the names on a command line. A dict stays one value where the trainer has a setting of its name."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and name not in whole:
            flat |= _dotted(value, whole, f"{name}.")
        else:
            flat[name] = value
    return flat


def _checksums(values: dict[str, Any]) -> dict[str, int]:
    """1 and 1.0 are one value, as a parser may turn either into the other."""
    as_read = json.loads(as_json(values), parse_int=float)
    return {name: zlib.crc32(json.dumps(value, sort_keys=True).encode()) for name, value in as_read.items()}


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A word may be too long for a path.
        return path.is_file()
    return False
