"""Moving rows out of rings and into them."""
