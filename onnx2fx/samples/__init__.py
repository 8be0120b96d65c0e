"""Inputs to run a model on: those that a user gives, and made-up ones."""
