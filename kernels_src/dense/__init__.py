"""Products with dense weights, at any token count."""
