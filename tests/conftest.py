import os
from pathlib import Path

import jax
import pytest

# Most of the suite's time is compilation, and many tests share programs.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Before JAX 0.11.2, XLA deadlocks if each thread of its pool runs a batched LAPACK call.
os.environ.setdefault("PJRT_NPROC", "8")
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each program holds memory mappings, and Linux aborts a process at 65,530 of them."""
    yield
    jax.clear_caches()
