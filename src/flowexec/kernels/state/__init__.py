"""Ops that keep state between steps."""
