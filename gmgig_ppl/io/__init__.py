"""Saving and loading. docs/file-format.md specifies the format."""
