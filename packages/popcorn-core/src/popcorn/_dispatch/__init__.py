"""The call path: the op object, its warm cache, and the routing of calls that miss it."""
