"""Running a plan. Start with `step`, which states the policy."""
