"""Weak supervision: learning from rules of unknown accuracy, with any number of labels."""
