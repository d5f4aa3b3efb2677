"""This folder goes on the path of a program that runs with ``trainer=``."""
