"""The HTML report."""

from jinja2 import Environment, PackageLoader

from raytrack._log import printable
from raytrack.cli import charts, terminal
from raytrack.cli.leaderboard import leaderboard
from raytrack.cli.phases import phases
from raytrack.store.stored_sweep import StoredSweep


def render(sweep: StoredSweep, metric: str | None = None, mode: str | None = None) -> bytes:
    board = leaderboard(sweep, metric, mode)
    parameters = list(dict.fromkeys(name for entry in board.trials for name in entry.config))
    timed = [phase for trial in sweep.trials for phase in phases(trial)]
    environment = Environment(loader=PackageLoader("raytrack.cli", ""), autoescape=True, trim_blocks=True)
    environment.filters |= {"cell": lambda value: printable(terminal.cell(value)), "point": terminal.point}
    page = environment.get_template("report.html.jinja").render(
        title=sweep.folder.name,
        board=board,
        headline=terminal.headline(board),
        colour=charts.colour,
        parameters=parameters,
        finalists=sweep.finalists[-1] if sweep.finalists else [],
        shown_steps={(one.trial_id, point.step): point.shown_step for one in board.trials for point in one.curve},
        curves=charts.curves(board),
        scatters=[charts.against(name, board) for name in parameters[: charts.MOST_PARAMETERS]],
        time_spent=charts.time_spent(timed) if timed else None,
    )
    return page.encode(errors="backslashreplace")
