"""What a drawing shows: which nodes get a box, which share one, and what is written where."""
