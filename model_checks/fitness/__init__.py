"""Checks that a printed model is fit for training code.

It must train, compile, export, run in half precision and run on another device.
"""
