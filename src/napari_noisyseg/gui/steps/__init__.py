"""The steps of the panel, top to bottom. Each displays part of the session, and has no state of its own."""
