"""vLLM's CPU platform, with none of the compiled operators that its GPU build lacks."""

import os


def name():
    return f"{__name__}.PlainCpu"


def __getattr__(wanted):
    """The class is made late, as vLLM asks for its name while it is still importing its platforms."""
    if wanted != "PlainCpu":
        raise AttributeError(wanted)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    class PlainCpu(CpuPlatform):
        get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)  # for which it needs no Triton
        import_kernels = staticmethod(lambda: None)

        @classmethod
        def check_and_update_config(cls, config):
            config.parallel_config.worker_cls = "vllm_worker.Worker"
            super().check_and_update_config(config)
            config.compilation_config.custom_ops = ["none"]
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # as on a GPU, and so that no rank imports vLLM again

    globals()[wanted] = PlainCpu
    return PlainCpu
