"""Hold a sweep's name for one run of the command, and keep its record. ``again.py`` decides what may be done."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from raytrack._log import logger
from raytrack._masking import is_secret_option
from raytrack.command.memory import again, aside, inputs, named_files, record
from raytrack.command.memory.again import Action, Verdict, Wanted
from raytrack.command.memory.inputs import Version
from raytrack.command.memory.record import Record, Search
from raytrack.command.sweep_file.entries import Entry
from raytrack.command.sweep_file.flags import remembered
from raytrack.command.sweep_file.parameters import Parameter
from raytrack.command.tuner import Sweep
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease, LeaseHeld, LeaseLost, is_held
from raytrack.store.location import RECORD, SWEEP

_PURPOSE = "the driver of a sweep"


class Claim:
    """One run's hold on a sweep. ``before`` is the record that the sweep's flags were completed from."""

    def __init__(self, sweep: Sweep, top: Entry, before: Record | None) -> None:
        self._sweep = sweep
        self._top = top
        self._before = before
        self._folder = sweep.folder
        file = sweep.file
        first_rules = before is not None and before.first_rules
        if not first_rules:
            _refuse_secret_parameters(file.parameters)
        as_if_new = Record(
            flags=remembered(file.flags),
            search=Search(file.method, _as_stored(file.parameters), sweep.schedule.whole_grid),
            metric=file.objective.metric,
            mode=file.objective.mode,
            versions=[self._present_version()],
            file_digest=named_files.digest(Path(top.file)),
            first_rules=first_rules,
        )
        shape = sweep.schedule.scheduler.shape()
        self._wanted = Wanted(as_if_new, sweep.trials, shape, file.needs_winner, file.flags.accept_changes)

    def look(self) -> Verdict:
        """Say what this run would do, and change nothing."""
        return again.decide(self._folder, self._before, self._wanted)

    @contextmanager
    def held(self) -> Iterator[Verdict]:
        """Keep other runs out, and store the record. If the sweep then never begins, the old record is put back."""
        with ExitStack() as stack:
            lease = self._lease(stack)
            if record.read(self._folder, self._top) != self._before:
                raise LeaseHeld(f"another run has just changed {self._folder.path}. Run the command again.")
            verdict = self.look()
            if verdict.action is Action.REPLACE:
                where = aside.rename(self._folder)
                logger.warning(f"The earlier results are void, so they are now in {where}.")
                lease = self._lease(stack)  # The first one moved with the folder.
            folder = replace(self._folder, guard=lease.check)
            if verdict.action is Action.RESTART:
                where = aside.move_trials(folder)
                logger.info(f"No trial has a score, so the mended sweep starts afresh. The old trials are in {where}.")

            run = record.this_run(self._wanted.record.flags)
            stored = replace(verdict.record, runs=[*verdict.record.runs, run])
            sessions_before = len(record.sessions(folder))
            record.write(folder, stored)
            try:
                yield verdict
            finally:
                with suppress(OSError, LeaseLost):  # The sweep's own error says what is wrong with storage.
                    if len(record.sessions(folder)) > sessions_before:
                        self._note_what_changed(folder, stored)
                    else:
                        self._put_back(folder)

    def _lease(self, stack: ExitStack) -> Lease:
        """Take a lease of the command's own. That of the experiment is for ``TrackingCallback``, which comes later."""
        place = self._folder / SWEEP / aside.COMMAND_LEASE
        try:
            lease = stack.enter_context(Lease(place, _PURPOSE))
        except LeaseHeld as error:
            raise LeaseHeld(str(error).replace(place.path, self._folder.path)) from None
        if is_held(self._folder):  # As by ``prune``. This refuses, or waits until the holder is known to be dead.
            Lease(self._folder, _PURPOSE).acquire().release()
        return lease

    def _present_version(self) -> Version:
        return inputs.present_version(self._sweep.file, skipped=[self._top.file, self._folder.path])

    def _note_what_changed(self, folder: Folder, stored: Record) -> None:
        """Learn which of the named files the trials write. Any other change is an edit that later trials have run."""
        began = stored.runs[-1].time
        last = stored.versions[-1]
        now = self._present_version()
        written = inputs.written_by_trials(last, now, began, now.time)
        outputs = sorted({*stored.outputs, *written})

        versions = list(stored.versions)
        changes = inputs.changes(inputs.without(last, outputs), now)
        if changes:
            edited_files = [name for name in changes if name in now.files]
            edited_at = min(map(os.path.getmtime, edited_files), default=now.time)
            edit = replace(now, time=max(began, edited_at), changes=changes, accepted=False)
            versions.append(inputs.without(edit, outputs))

        if outputs != stored.outputs or versions != stored.versions:
            record.write(folder, replace(stored, outputs=outputs, versions=versions))

    def _put_back(self, folder: Folder) -> None:
        """Forget the flags of a run that was refused, which the next run would otherwise keep."""
        if self._before is not None:
            record.write(folder, self._before)
        elif not snapshots.sessions(folder):
            (folder / SWEEP).delete_file(RECORD)


def _as_stored(parameters: list[Parameter]) -> list[dict[str, object]]:
    """Give the parameters as they will read back from JSON, so that they compare with a stored record's."""
    names = ("path", "values", "probabilities", "distribution", "arguments", "q")
    described = []
    for parameter in parameters:
        described.append({name: getattr(parameter, name) for name in names})
    return list(json.loads(json.dumps(described, default=repr)))


def _refuse_secret_parameters(parameters: list[Parameter]) -> None:
    for parameter in parameters:
        name = parameter.name
        if any(isinstance(value, str) and is_secret_option(name, value) for value in parameter.values):
            raise ValueError(
                f"the parameter {name} holds a secret, and every trial's config is stored and shown. Take it out of "
                f"parameters, and give it in the command, as --{name}=${{envvar:NAME}}."
            )
