"""Number formats, and the orders in which weights are stored."""
