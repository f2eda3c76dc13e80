"""Reading a user's files: first `pixels`, then their `labels`, then whole data `sets`."""
