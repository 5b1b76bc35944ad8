"""The plugin for vLLM. `internals.py` lists all that it takes from there."""
