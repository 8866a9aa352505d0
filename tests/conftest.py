import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run several processes at once, whose threads would otherwise fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith(("HEADRACE_", "OTEL_"))]:
    if not name.startswith(("HEADRACE_TEST_", "HEADRACE_CUDA_ARCH")):
        del os.environ[name]


@pytest.fixture(scope="session")
def emulated_gpu(tmp_path_factory):
    from tests.kernels.emulator import EmulatedGpu  # torch must see the environment above

    return EmulatedGpu(tmp_path_factory.mktemp("emulator"))
