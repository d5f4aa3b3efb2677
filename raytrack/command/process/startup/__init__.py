"""This folder goes on the Python path of a command's program."""
