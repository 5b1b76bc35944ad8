"""Passes that decide how a program runs on a target. Each returns its decisions, which make up the schedule."""
