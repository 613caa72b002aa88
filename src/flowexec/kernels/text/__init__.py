"""This package defines the ops on strings, and the lookup tables that models prepare text with.

A string tensor has dtype object, and each element is a str or bytes. Read `encoding` first, which
converts between the two and has the helpers that the other modules share.
"""
