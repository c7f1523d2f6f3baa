"""How long an implementation takes, and how long it has to."""
