"""Moving rows between tables and the files that other programs read and write."""
