"""Noisy label sources. Each yields class ids, with 0 for unlabelled."""
