"""Device code and launch helpers that several families share."""
