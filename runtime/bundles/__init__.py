"""Kernels compiled ahead of time, for hosts with no compiler. `docs/deployment.md` describes the format."""
