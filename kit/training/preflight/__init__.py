"""Whether training can work, found out before the hours are spent."""
