"""Graphs as text, HTML and SVG."""
