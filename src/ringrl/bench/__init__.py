"""The benchmark behind `ringrl bench`."""
