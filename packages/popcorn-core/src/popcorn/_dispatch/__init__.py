"""The path of a call that an op's warm cache doesn't know: checking it, choosing what runs, and running that."""
