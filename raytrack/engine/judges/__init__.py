"""The decisions of raytrack's schedulers. ``tune/schedulers`` puts them behind Tune's hooks."""
