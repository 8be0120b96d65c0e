"""Rules that drop a call, or give it a plainer form."""
