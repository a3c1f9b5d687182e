"""The first half of a draw: from random numbers to every id that the batch needs."""
