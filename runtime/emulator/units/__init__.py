"""The units that run beside the threads."""
