"""The processes of `coldrow serve`: the server, the supervisor and its workers, and their ports."""
