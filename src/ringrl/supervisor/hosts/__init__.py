"""Running a run's actors on another machine."""
