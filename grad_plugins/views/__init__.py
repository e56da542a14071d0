"""Functions of a record: something to log, look at or hear."""
