"""A client of the HTTP API, for `microkiln submit`."""
