"""Steps that are traced, or whose numbers are checked."""
