"""Follows what orders one block, or one kernel, after another."""
