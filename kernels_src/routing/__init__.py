"""From a router's logits to routes that are sorted by expert."""
