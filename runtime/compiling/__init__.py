"""Takes a traced kernel through each stage of compilation, and keeps the results on disk."""
