"""Quantised calls become layers that hold their own scales and zero points.

Only floats then pass between layers, so repeated blocks have identical graphs.
"""
