"""The one error that skips a check instead of failing it."""


class UnavailableError(Exception):
    """A model, or a package that it needs, can't be fetched."""
