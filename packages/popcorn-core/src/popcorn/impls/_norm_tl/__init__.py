"""Device code and launches that the norms share."""
