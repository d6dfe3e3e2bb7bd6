"""Runs a resolved pipeline and its sweep, computing only the results that are not cached."""
