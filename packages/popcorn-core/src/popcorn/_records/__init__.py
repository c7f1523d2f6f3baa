"""Evidence: what a record holds, and the Parquet store that keeps it."""
