"""Ops on strings, and the tables that models prepare text with."""
