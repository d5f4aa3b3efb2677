"""Run a program as one attempt of a trial, and judge what came of it."""
