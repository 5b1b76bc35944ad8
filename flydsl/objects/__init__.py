"""Python's objects as a kernel meets them: what each holds, and which of them a function can reach."""
