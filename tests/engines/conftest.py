"""Each file here runs in its engine's own environment, which `make test-engines` makes. Nothing leaves loopback."""

import os
import sys
from pathlib import Path

import pytest

ON_CPU = Path(__file__).parent / "on_cpu"

sys.path.insert(0, str(ON_CPU))
os.environ.update(
    PYTHONPATH=os.pathsep.join(filter(None, [str(ON_CPU), os.environ.get("PYTHONPATH")])),
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",  # which it demands of two ranks, and uses only with AMX
)


@pytest.fixture(scope="session", autouse=True)
def turned_on(environment, tmp_path_factory):
    log = tmp_path_factory.mktemp("kernels") / "log"
    log.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLYDSL_MOE", "1")
        patch.setenv("KERNEL_LOG", str(log))
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))
        yield
