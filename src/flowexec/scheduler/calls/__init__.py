"""One call of one unit of a plan, in each of the ways that it can run and end."""
