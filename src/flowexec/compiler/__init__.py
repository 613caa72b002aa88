"""From fetches and feeds to a plan: prune, simplify, cut into regions, fuse, generate code."""
