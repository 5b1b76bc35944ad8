"""What the operators should give, in torch and at higher precision."""
