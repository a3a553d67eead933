"""Pure scheduling: events and the time go in, decisions come out. No clock, thread or I/O."""
