"""Plumbing that knows neither paper: argument checks, files, progress and named randomness."""
