"""From flags to a run that is known to fit."""
