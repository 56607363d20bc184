"""amptutor."""
