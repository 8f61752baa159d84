"""Lists the flags of horovodrun that only set variables, have no effect, or are rejected."""

# Maps each flag that takes a value to the variable that it sets, and the unit to append.
VALUES = {
    "--fusion-threshold-mb": ("HVCORE_FUSION_THRESHOLD", "M"),
    "--cycle-time-ms": ("HVCORE_BACKGROUND_DELAY", "ms"),
    "--cache-capacity": ("HVCORE_CACHE_CAPACITY", ""),
    "--timeline-filename": ("HVCORE_TIMELINE", ""),
    "--start-timeout": ("HVCORE_START_TIMEOUT", ""),
    "--stall-check-warning-time-seconds": ("HVCORE_STALL_WARNING", ""),
    "--stall-check-shutdown-time-seconds": ("HVCORE_TIMEOUT", ""),
    "--log-level": ("HVCORE_LOG_LEVEL", ""),
}

# Maps each flag without a value to the variables that it sets.
SWITCHES = {
    "--autotune": {"HVCORE_AUTOTUNE": "1"},
    "--no-autotune": {"HVCORE_AUTOTUNE": "0"},
    "--no-stall-check": {"HVCORE_STALL_WARNING": "0", "HVCORE_TIMEOUT": "0"},
    "--gloo": {"HOROVOD_CONTROLLER": "gloo"},
    "--tcp": {"NCCL_IB_DISABLE": "1"},
}

# These flags take no value, and are ignored.
IGNORED_SWITCHES = [
    "--disable-cache", "--stall-check",
    "--hierarchical-allgather", "--no-hierarchical-allgather",
    "--hierarchical-allreduce", "--no-hierarchical-allreduce",
    "--log-hide-timestamp", "--no-log-hide-timestamp",
    "--log-with-timestamp", "--log-without-timestamp",
    "--mpi-threads-disable", "--no-mpi-threads-disable",
    "--timeline-mark-cycles", "--no-timeline-mark-cycles",
    "--torus-allreduce", "--no-torus-allreduce",
]  # fmt: skip

_TUNING = "--autotune has no settings, and logs its result"
# Maps each flag whose value is ignored to the note that hvrun prints. None can change a result.
IGNORED_VALUES = {
    "--autotune-bayes-opt-max-samples": _TUNING,
    "--autotune-gaussian-process-noise": _TUNING,
    "--autotune-log-file": _TUNING,
    "--autotune-steps-per-sample": _TUNING,
    "--autotune-warmup-samples": _TUNING,
    "--gloo-timeout-seconds": "use --stall-check-shutdown-time-seconds, which is 1800 by default",
    "--num-nccl-streams": "a communicator has one stream",
    "--thread-affinity": "use taskset, or --binding-args with --mpi",
}

# Maps each flag that is rejected to what the user should do instead.
REJECTED = {
    "--config-file": "use flags, or HVCORE_* variables",
    "--jsrun": "start the program with jsrun itself, and set HVCORE_BACKEND=shm+mpi",
}
