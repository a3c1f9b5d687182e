"""Kinds of file. Each lists its arrays as `Column`s, and knows nothing of episodes."""
