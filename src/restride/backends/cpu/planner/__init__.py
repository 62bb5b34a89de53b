"""The native planner: from a nest to a schedule. `schedule.add_copy` is the way in."""
