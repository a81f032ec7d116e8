"""What the tests and the benchmarks share: clusters, servers, producers and the simulation."""
