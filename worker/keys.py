"""API keys."""

LOCAL = "local"  # owns what is submitted while the service has no keys
