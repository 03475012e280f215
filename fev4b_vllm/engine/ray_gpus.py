"""A script that prints how many GPUs the Ray cluster has free: `python ray_gpus.py WANTED`."""

import sys
import time

_PATIENCE_SECONDS = 5  # a server that has just ended may still hold some


def free_gpus(wanted: int) -> int:
    import ray

    ray.init(log_to_driver=False)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (free := int(ray.available_resources().get("GPU", 0))) < wanted and time.monotonic() < deadline:
        time.sleep(0.2)
    return free


if __name__ == "__main__":
    print(free_gpus(int(sys.argv[1])))
