"""Sessions: from fetches and feeds to cached plans, and from plans to results."""
