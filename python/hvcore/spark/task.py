"""What a rank can ask about the task of Spark that it runs in."""

import json
import os

_GPUS_VARIABLE = "HVRUN_SPARK_GPUS"


def get_available_devices() -> list[str]:
    """Returns the addresses of the GPUs that Spark has given to this rank's task."""
    return list(json.loads(os.environ.get(_GPUS_VARIABLE, "[]")))
