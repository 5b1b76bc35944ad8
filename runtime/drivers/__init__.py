"""The GPU vendors' drivers, through ctypes."""
