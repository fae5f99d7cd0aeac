"""The Python API. Import its names from `ringrl` itself."""
