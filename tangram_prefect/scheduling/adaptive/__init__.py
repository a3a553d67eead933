"""Our own scheduler. docs/scheduling.md explains its rules, and what each is worth."""
