"""Running per-image tasks in threads, processes or on a cluster."""
