"""The `raywei` command."""
