"""The draws of the selectors that need no tree."""
