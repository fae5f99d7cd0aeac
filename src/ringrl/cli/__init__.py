"""The `ringrl` command."""
