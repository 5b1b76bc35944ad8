"""Gets elements into a thread's registers and out again, from memory or from other threads."""
