"""Loading and prewarming checkpoints: the producer, dtype conversion and tensor-parallel plans."""
