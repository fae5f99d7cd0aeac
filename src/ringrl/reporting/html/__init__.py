"""What reports and the notebook's progress are drawn with."""
