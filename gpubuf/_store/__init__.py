"""Where steps lie, and the calls that write and read them. Nothing here is public."""
