"""Which steps are alive, their episodes, and which of them are valid starts."""
