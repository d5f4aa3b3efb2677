"""Stand between a program and W&B's client, as W&B's own sweep agent would.

The start-up hook sends ``wandb.init`` and ``wandb.login`` here. The program's run is the trial's one run, through all
its attempts. What it logs still reaches W&B, and is reported to the trial too.
"""

import atexit
import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from raytrack.inside import notes, process, signs, wandb_rows

VARIABLE = "RAYTRACK_WANDB"


@dataclass(frozen=True)
class Terms:
    """What the trial tells its program of the run. ``project`` and ``entity`` are the sweep file's."""

    run_id: str
    group: str
    afresh: bool  # The attempt begins from nothing, and not from a checkpoint.
    has_trainer: bool
    project: str | None = None
    entity: str | None = None

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


@dataclass
class _Run:
    """The program's newest run."""

    log: Callable[..., None]  # W&B's own, for that run.
    steps_in_wandb: int  # Those that an earlier attempt logged, which this one does again.
    is_the_sweeps: bool  # The sweep file names its project.
    has_logged: bool = False


_run: _Run | None = None


def login(wandbs_login: Callable[..., bool], *arguments: Any, **options: Any) -> bool:
    """Nobody is there to type a key, so a program without one goes on."""
    return wandbs_login(*arguments, **options | {"prompt": False})


def init(wandbs_init: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    global _run
    terms, rows = _terms(), wandb_rows.current()
    given = inspect.signature(wandbs_init).bind(*arguments, **options).arguments
    if process.rank() > 0:
        return wandbs_init(**given | {"mode": "disabled"})
    run = wandbs_init(**_arguments(given, terms))
    rows.are_held |= terms.has_trainer
    rows.end_row()
    rows.step = 0
    online = not (run.offline or run.disabled)
    steps_in_wandb = 0
    if online and run.resumed and terms.afresh and _run is None:
        steps_in_wandb = run.summary.get("_step", -1) + 1  # ``run.step`` is 0 until something is logged.
    wandbs_log = functools.partial(_watch_logs(run.__class__), run)
    _run = _Run(wandbs_log, steps_in_wandb, is_the_sweeps=terms.project is not None)
    if not run.disabled and run.id == terms.run_id:
        notes.write(notes.RunBegan(run.id, run.project, run.entity, online, os.path.relpath(run.dir)))
    atexit.register(_finish, run, os.getpid())
    _watch_finish(run.__class__)
    _watch_summary(run)
    _watch_config(run.config.__class__)
    wandb = sys.modules["wandb"]
    if wandb.run is run:
        wandb.log = run.log  # type: ignore[attr-defined]
    return run


def mirrors() -> bool:
    """Whether the sweep file asks for W&B, and the program has an open run in place of the driver's."""
    return _run is not None and _run.is_the_sweeps and sys.modules["wandb"].run is not None


def mirror(metrics: dict[str, Any], is_scored: bool) -> None:
    """Show a report in that run. If the program logs rows of its own, only a scored one is added, to its next row."""
    assert _run is not None
    if not _run.has_logged:
        _run.log(metrics)
    elif is_scored:
        _run.log(metrics, commit=False)


def _finish(run: Any, pid: int) -> None:
    """Finish a run that the program has left open, before W&B's own exit hook does.

    That hook closes its socket while answers may be on their way. Its service can then miss the order to end, and the
    program waits for it for ever.
    """
    if os.getpid() == pid:
        run.finish(exit_code=int(hasattr(sys, "last_value")))


def _terms() -> Terms:
    return Terms(**json.loads(os.environ[VARIABLE]))


def _arguments(given: dict[str, Any], terms: Terms) -> dict[str, Any]:
    """As under W&B's agent, the sweep's project and id overrule the program's."""
    wandb = sys.modules["wandb"]
    if wandb.run is not None and given.get("reinit") == "create_new":
        return given
    settings = given.get("settings") or {}
    if not isinstance(settings, dict):
        settings = {name: getattr(settings, name) for name in settings.model_fields_set}
    mode = given.get("mode") or settings.get("mode") or wandb.setup().settings.mode
    if mode == "online" and wandb.run is None and not (settings.get("api_key") or wandb.login(verify=False)):
        print("raytrack: There is no W&B API key, so this run is logged offline.", file=sys.stderr)
        mode = "offline"
    return given | {
        "id": terms.run_id,
        "mode": mode,
        "resume": "allow" if mode == "online" else None,
        "project": terms.project or given.get("project"),
        "entity": terms.entity or given.get("entity"),
        "group": given.get("group") or os.environ.get("WANDB_RUN_GROUP") or terms.group,
        # The client's own answer to the Stop button is a SIGINT, after which the trial would be retried.
        "settings": {"stop_fn": lambda: notes.write(notes.StopPressed()), **settings},
    }


@functools.cache
def _watch_logs(run_class: Any) -> Callable[..., None]:
    """Returns W&B's own ``log``. A disabled run has a class of its own."""
    wandbs_log = run_class.log

    @functools.wraps(wandbs_log)
    def log(run: Any, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        assert _run is not None
        rows = wandb_rows.current()
        if rows.trial_is_over:
            raise SystemExit(0)
        if (rows.step if step is None else step) >= _run.steps_in_wandb:
            wandbs_log(run, data, step, commit)
        _run.has_logged = True
        rows.log(data, step, commit)

    run_class.log = log
    return wandbs_log


@functools.cache
def _watch_finish(run_class: Any) -> None:
    """Give the trial the last rows before the run is finished, which may hang."""

    def watched(wandbs_finish: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wandbs_finish)
        def finish(run: Any, *arguments: Any, **options: Any) -> Any:
            given_a_failure = any(arguments[:1]) or options.get("exit_code")
            if given_a_failure or sys.exc_info()[1] or process.join().has_failed():
                return wandbs_finish(run, *arguments, **options)
            wandb_rows.current().send_the_rest()
            with signs.closing_down():
                return wandbs_finish(run, *arguments, **options)

        return finish

    for name in ("finish", "__exit__"):
        setattr(run_class, name, watched(getattr(run_class, name)))


def _watch_summary(run: Any) -> None:
    def note(values: Any) -> None:
        notes.write(notes.Summary(wandb_rows.scalars(values)))

    summary = run.summary
    if run.disabled:  # Its summary is a plain dict.
        process.join().at_exit(lambda: note(summary))
        return
    wandbs_update = summary.update

    def update(values: Any) -> None:
        wandbs_update(values)
        note(values)

    vars(summary)["update"] = update  # Setting an item calls it. Setting an attribute would set an item.


@functools.cache
def _watch_config(config_class: Any) -> None:
    """A program that reads ``wandb.config`` gets its parameters there, whatever its command passes on."""
    note_once = functools.cache(lambda: notes.write(notes.ConfigRead()))

    def watched(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def method(*arguments: Any) -> Any:
            value = read(*arguments)
            note_once()
            return value

        return method

    for name in ("__getitem__", "get", "items", "_as_dict"):
        setattr(config_class, name, watched(getattr(config_class, name)))
