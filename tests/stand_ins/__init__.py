"""Stand-ins for hardware that the test machine lacks."""
