"""The commands, in a file for each kind of work. A new one is added to the list here."""

from raytrack.cli.commands import compare, demo, export, kept, logs, publish, recover, spent, status, steer, sweep, why

# In the order in which the API page shows them.
COMMANDS = [
    status.status,
    steer.stop,
    steer.add,
    kept.best,
    export.export,
    kept.checkpoints,
    why.why,
    logs.logs,
    spent.timing,
    spent.cost,
    kept.prune,
    publish.report,
    compare.compare,
    publish.sync,
    kept.verify,
    recover.recover,
    demo.demo,
    sweep.sweep,
]
