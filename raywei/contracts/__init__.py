"""The Host Weight Runtime contract: validated records and protocols, with no I/O."""
