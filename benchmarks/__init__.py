"""Each module measures raytrack beside a peer in the same run. ``python -m benchmarks`` runs them all."""
