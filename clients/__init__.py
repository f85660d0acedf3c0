"""Programs that talk to a server. None of them imports torch."""
