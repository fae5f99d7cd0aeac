"""What ringrl asks of Linux."""
