"""Getting an artifact into a domain: from a peer, another NUMA domain, the remote store or a provider."""
