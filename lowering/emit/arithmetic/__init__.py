"""Works out a thread's own elements: arithmetic, conversions and products."""
