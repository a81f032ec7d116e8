"""What lies outside the cluster: buckets, the remote store, and users' own providers."""
