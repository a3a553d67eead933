"""What makes a grant true on the machine, and undoes it."""
