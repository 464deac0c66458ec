"""Training of the shipped networks, on generated tissue alone."""
