"""Tools for those who work on qir."""
