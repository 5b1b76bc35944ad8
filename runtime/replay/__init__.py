"""`@fly.replayed` and `fly.precompile`: plans for whole calls of host code."""
