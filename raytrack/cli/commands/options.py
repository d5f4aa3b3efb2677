"""The arguments and options that several commands share."""

import math
from collections.abc import Callable

import click

COUNT = click.IntRange(min=1)
experiment_argument = click.argument("path", metavar="EXPERIMENT")
seed_option = click.option("--seed", metavar="KEY", help="The config's key for the seed.  [default: seed]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _finite(context: click.Context, option: click.Parameter, price: float | None) -> float | None:
    if price is not None and not math.isfinite(price):
        raise click.BadParameter(f"{price} is not a price")
    return price


price_option = click.option("--price", type=click.FloatRange(min=0), callback=_finite, help="Of one GPU hour.")


def ranking_options(command: Callable[..., None]) -> Callable[..., None]:
    metric = click.option("--metric", help="What to rank by.  [default: the sweep's own]")
    mode = click.option("--mode", type=click.Choice(["max", "min"]), help="[default: the sweep's own, else max]")
    return metric(mode(command))
