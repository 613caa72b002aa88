"""Ops on images and on the boxes that detectors find in them."""
