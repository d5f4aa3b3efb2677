"""``raytrack compare``: two checkpoints, prompt by prompt."""

from dataclasses import asdict
from typing import Any

import click
from rich import box
from rich.table import Table
from rich.text import Text

from raytrack.cli import phrases, terminal
from raytrack.cli.commands.options import COUNT, json_option
from raytrack.cli.terminal import show, show_json
from raytrack.results import comparison, completions, pairs
from raytrack.results.completions import KeptText, SideBySide

_MOST_IDS = 20


@click.command()
@click.argument("paths", metavar="EXPERIMENT [OTHER | TRIAL TRIAL]", nargs=-1, required=True)
@click.option("--metric", default="val", show_default=True, help="The name that the scores were reported under.")
@click.option("-k", "--k", type=COUNT, help="The k of pass@k.  [default: the one that was reported]")
@click.option(
    "--show",
    "most",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    help="Print the completions of this many prompts gained, and as many lost.",
)
@json_option
def compare(paths: tuple[str, ...], metric: str, k: int | None, most: int, as_json: bool) -> None:
    """Compare two checkpoints, prompt by prompt.

    One experiment compares its winner with the best of its other trials. Two paths compare their best checkpoints,
    and each may be an experiment's, a trial's or a checkpoint's. An experiment and two trials compare those.
    """
    a, b = pairs.chosen(paths, metric)
    result = comparison.compare(a, b, metric, k)
    texts_a = completions.of_checkpoint(a, metric)
    texts_b = completions.of_checkpoint(b, metric)
    gained = completions.side_by_side(texts_a, texts_b, result.gained)
    lost = completions.side_by_side(texts_a, texts_b, result.lost)
    if as_json:
        texts = {"gained": gained, "lost": lost}
        show_json({"a": a.path, "b": b.path, **asdict(result), "tied": result.tied, "completions": texts})
        return
    show(f"First: {a.path}", f"Second: {b.path}", str(result))
    _show_prompts("Gained", result.gained, gained[:most])
    _show_prompts("Lost", result.lost, lost[:most])


def _show_prompts(title: str, prompt_ids: list[Any], texts: list[SideBySide]) -> None:
    if prompt_ids:
        named = ", ".join(map(repr, prompt_ids[:_MOST_IDS]))
        if len(prompt_ids) > _MOST_IDS:
            named += ", and more, which --json lists"
        show(f"{title}: {named}.")
    if texts:
        show(_texts_table(texts), "")


def _texts_table(texts: list[SideBySide]) -> Table:
    table = Table(box=box.HORIZONTALS, show_lines=True, pad_edge=False, show_edge=False)
    for header, width in (("prompt", 24), ("first", 60), ("second", 60)):
        table.add_column(header, overflow="fold", max_width=width)
    for pair in texts:
        table.add_row(terminal.line(pair.prompt_id), _first_text(pair.a), _first_text(pair.b))
    return table


def _first_text(side: list[KeptText]) -> Text:
    if not side:
        return Text("(not kept)")
    outcome = "failed"
    if side[0].passed:
        outcome = "passed"
    return Text(phrases.lines(f"[{outcome}] {side[0].completion}"))
