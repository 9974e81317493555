"""Cores, devices and randomness: what makes a run fast and the same every time."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version

import numpy as np

from feddose.core.errors import InputError

#: Raise it when, between two releases, a change alters what is read from a scan or what a cache
#: entry, a checkpoint or an unfinished run holds.
_LAYOUT_VERSION = 2
#: In bytes: just under the largest block that glibc will take from its own heap.
_LARGEST_REUSED = 31 * 2**20
#: Where Slurm, Grid Engine, PBS, Torque and LSF say what a job was given. Not all enforce it.
_SCHEDULERS_CORES = (
    "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)  # fmt: skip
#: NVIDIA's libraries read this as they load, and it overrules whatever PyTorch asks of them.
_TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_PACKAGES = ("feddose", "torch", "numpy", "scipy", "scikit-learn")


def generator(seed: int, *context: object) -> np.random.Generator:
    """Return a generator that depends on the seed and the context, and on nothing else."""
    digest = hashlib.sha256(repr((int(seed), *context)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


def versions() -> dict[str, str]:
    """Return the versions of FedDOSE and its numerical libraries, as results record them."""
    return {package: version(package) for package in _PACKAGES}


@cache
def code_version() -> str:
    """Return a digest of the versions on which a result's bits depend.

    Cached readings, checkpoints and unfinished runs are marked with it.
    """
    packages = [version(package) for package in ("feddose", "numpy", "scipy", "torch")]
    return hashlib.sha256(repr((_LAYOUT_VERSION, packages)).encode()).hexdigest()[:16]


def job_count(jobs: int | None) -> int:
    """Return ``jobs``, or if it is ``None`` the number of cores that this process may use."""
    if jobs is None:
        # It allows for the process's affinity, and for a container's quota.
        from loky import cpu_count

        granted = (os.environ.get(name, "") for name in _SCHEDULERS_CORES)
        return min([int(cpu_count()), *(int(n) for n in granted if n.isdecimal() and int(n))])
    if jobs < 1:
        raise InputError(f"jobs must be at least 1, but is {jobs}. Leave it out to use every core.")
    return jobs


def check_seed(seed: int) -> None:
    """Refuse a seed that does not fit in 32 bits."""
    if not 0 <= seed < 2**32:
        raise InputError(f"The seed is {seed}. Give a whole number from 0 to {2**32 - 1}.")


def check_device(device: str) -> None:
    """Refuse a device that is neither the CPU nor a GPU that PyTorch sees and keeps precise."""
    if device == "cpu":
        return
    if _TF32_OVERRIDE in os.environ:
        os.environ[_TF32_OVERRIDE] = "0"
    import torch

    named = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not named:
        raise InputError(f"The device {device!r} is unknown. Use cpu, cuda or cuda:N.")
    if int(named[1] or 0) >= torch.cuda.device_count():
        raise InputError(
            f"PyTorch {torch.__version__} sees no device {device!r}. "
            "Use --device cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    # PyTorch loads its linear algebra for CUDA at the first call, which two threads must not race.
    torch.linalg.qr(torch.eye(2, device=device))
    with _full_precision():
        # TF32 has ten bits, and rounds these to one.
        values = torch.full((256, 256), 1 + 2.0**-16, dtype=torch.float32, device=device)
        is_exact = torch.equal(values @ torch.eye(256, dtype=values.dtype, device=device), values)
    if not is_exact:
        raise InputError(
            f"The device {device!r} multiplies in less than single precision, which would change "
            f"the results. Start again with {_TF32_OVERRIDE}=0, or use --device cpu."
        )


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turn off TF32 and bfloat16 in PyTorch's products, whatever a flag or a variable has set."""
    import torch

    with ExitStack() as stack:
        # Later releases have a setting for each backend too, and the general one overwrites them.
        for backend in torch.backends.cuda, torch.backends.mkldnn:
            with suppress(AttributeError):
                stack.callback(
                    setattr, backend.matmul, "fp32_precision", backend.matmul.fp32_precision
                )
        # That one cannot be read while they disagree with it.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def reuse_memory() -> None:
    """Free a block so large that glibc reuses the memory of all smaller ones from then on.

    Until then every array of a scan comes fresh from the system, which costs a fifth of the time.
    """
    np.empty(_LARGEST_REUSED, np.uint8)


@contextmanager
def one_thread_each() -> Iterator[None]:
    """Keep each numerical call on its caller's thread, and in full precision.

    Work is shared out by scan and by site instead, so no sum's order depends on the cores.
    PyTorch is held only if it has been imported, so a caller that trains finds its method first.
    """
    from threadpoolctl import threadpool_limits

    reuse_memory()
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            stack.enter_context(_full_precision())
        stack.enter_context(threadpool_limits(1))
        yield
