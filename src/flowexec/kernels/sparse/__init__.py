"""This package defines the ops on ragged and sparse tensors, each held as a few dense tensors.

Read `layouts` first. It describes those tensors, and checks them for the kernels of the other
modules, since their indices may come from a feed.
"""
