"""Dispatch between variants, the tables that record the fastest, and the tuner that measures them.

Public    autotune, bench
Choosing  dispatch, choices, decisions, variants
Tables    catalogue, tables, sheets, spelling, fields, checks, reach
Search    tuner, trial, journal, timing, copies
"""
