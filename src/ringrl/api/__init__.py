"""What Python programs call. Import these names from `ringrl` itself."""
