"""Works the rings, and the other tiles that pass through shared memory."""
