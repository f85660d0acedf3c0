"""Loading models: their versions, the repository, and the hot set."""
