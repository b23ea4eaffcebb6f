"""The event types, and reading and writing them."""
