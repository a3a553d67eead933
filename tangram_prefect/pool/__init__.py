"""The live pool: it feeds the scheduler events and carries out its decisions."""
