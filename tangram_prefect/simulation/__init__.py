"""Virtual time around the schedulers that run live."""
