"""Graphs as text and HTML."""
