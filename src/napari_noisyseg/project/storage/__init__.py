"""Run directories and autosaves."""
