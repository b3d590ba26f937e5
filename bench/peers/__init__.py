"""Other systems, each tuned, and each run by a worker in its own environment."""
