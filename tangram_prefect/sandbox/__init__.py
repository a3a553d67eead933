"""The `Sandbox` handle, a module per backend, and the executor that runs inside."""
