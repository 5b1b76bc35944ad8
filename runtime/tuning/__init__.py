"""Dispatch between variants, the tables that record the fastest, and the tuner that measures them."""
