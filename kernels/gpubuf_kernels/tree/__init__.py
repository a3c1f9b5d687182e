"""Drawing in proportion to weights."""
