"""Each backend turns a `Plan` into running code. None imports another."""
