"""The public functions. Each checks its arguments, names a change of view, and hands both to `materialize`."""
