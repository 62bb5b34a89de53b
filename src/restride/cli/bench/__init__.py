"""`restride bench`."""
