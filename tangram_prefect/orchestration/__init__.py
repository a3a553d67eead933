"""All Prefect glue: `@action`, the task runner, and artifacts."""
