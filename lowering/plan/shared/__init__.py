"""Decides what lies in shared memory, how, and for how long."""
