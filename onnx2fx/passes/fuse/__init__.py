"""Rules that turn an exporter's spelled-out idiom back into one call."""
