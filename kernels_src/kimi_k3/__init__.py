"""Kimi-K3's route-sort, its handoff, and its whole mixture-of-experts layer."""
