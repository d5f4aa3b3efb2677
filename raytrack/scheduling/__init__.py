"""What decides which trials run, pause and stop. ``tune/schedulers`` puts it behind Tune's hooks."""
