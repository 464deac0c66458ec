"""Network modules, their inputs, shipped weights and devices."""
