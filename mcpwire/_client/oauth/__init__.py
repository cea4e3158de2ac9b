"""Signs a client in, as the specification's authorization pages describe."""
