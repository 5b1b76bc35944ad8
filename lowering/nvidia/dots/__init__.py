"""The dots that NVIDIA's targets plan and emit in ways of their own."""
