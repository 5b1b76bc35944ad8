"""What one thread's program is made of: registers, symbolic integers, primitives and barriers."""
