"""Fixed rules that find structures by colour and shape."""
