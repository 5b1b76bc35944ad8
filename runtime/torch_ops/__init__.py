"""Host functions as torch ops: their signatures, their checks, and replaying their launches."""
