"""`@fly.kernel`: from a call to a launch, slowly the first time and then by generated code."""
