"""Finding weight files on disk, at a URL or on the Hub, and reading them safely."""
