"""The schedulers and the searcher, as Tune calls them."""
