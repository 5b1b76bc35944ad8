"""The plugin for SGLang. `internals.py` lists all that it takes from there."""
