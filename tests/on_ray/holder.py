"""A driver that keeps a tensor through one trial, and says on request whether its values are still right.

    python -m tests.on_ray.holder ADDRESS MODEL TRIAL [uncured]

`uncured` holds only Ray's buffer, which is what one would think is enough.
"""

import functools
import os
import sys

import numpy
import ray

import raywei
from raywei.carriers import plasma


def watch(tensor):
    print("holding", flush=True)
    sys.stdin.readline()
    print("right" if numpy.array_equal(tensor.numpy(), numpy.arange(len(tensor))) else "wrong", flush=True)


if __name__ == "__main__":
    address, model, trial, *uncured = sys.argv[1:]
    if uncured:
        plasma.PlasmaHold = lambda buffer, _: functools.partial(id, buffer)  # which can be weakly referenced
    ray.init(address, log_to_driver=False)
    with raywei.load(model, carrier="plasma", mode="required") as lease:
        tensor = lease.tensors["w"]

    if trial == "shutdown":
        ray.shutdown()
    elif trial == "child drops it":
        if not (child := os.fork()):
            del tensor
            os._exit(0)
        os.waitpid(child, 0)
    elif trial.startswith("parent"):
        signal, signalled = os.pipe()
        if child := os.fork():
            if trial == "parent exits":
                sys.exit()  # which closes its end of the pipe
            del tensor
            os.close(signalled)
            os.waitpid(child, 0)
            print("parent lives", flush=True)
            sys.stdin.readline()
            sys.exit()
        os.close(signalled)
        os.read(signal, 1)
        watch(tensor)
        os._exit(0)
    watch(tensor)
