"""A cluster's shard folders as one store, in this process and without gRPC."""
