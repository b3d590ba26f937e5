"""What `embervault train` does around the model: data, scores, resuming, and local clusters."""
