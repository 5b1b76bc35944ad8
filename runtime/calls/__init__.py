"""What one call of a kernel is: its arguments, what it is specialised on, and what it must satisfy."""
