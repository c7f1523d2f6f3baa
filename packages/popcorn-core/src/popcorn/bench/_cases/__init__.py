"""Which cases an op is measured on, and the inputs that are drawn for them."""
