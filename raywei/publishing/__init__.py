"""Named versions of a model's weights: publishing them, and reading them as a source."""
