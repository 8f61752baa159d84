"""The output of `hvrun --check-build`."""

from .. import Backend, __version__, built_backends, has_nccl


def describe_build() -> str:
    parts = {
        "Shared memory": Backend.SHM in built_backends(),
        "MPI": Backend.MPI in built_backends(),
        "Gloo": Backend.GLOO in built_backends(),
        "UCX": Backend.UCX in built_backends(),
        "NCCL": has_nccl(),
    }
    lines = [f"  [{'X' if is_built else ' '}] {name}" for name, is_built in parts.items()]
    return "\n".join([f"hvcore {__version__}, for any framework, with:", *lines])
