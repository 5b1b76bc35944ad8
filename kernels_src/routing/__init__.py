"""From a router's logits to routes that are sorted by expert. `routes.py` defines the words."""
