"""Settings for a Prefect server that starts from this process. It imports nothing of Prefect's."""

import os

# By default the server writes each task run by itself, at about 14 a second.
BATCHING = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "500",
}


def batch_in_temporary_server() -> None:
    """It inherits the environment, and starts before any flow does. The user's own values win."""
    for variable, value in BATCHING.items():
        os.environ.setdefault(variable, value)
