"""Turns a Python function into tile IR by running it."""
