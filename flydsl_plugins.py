"""The entry points that vLLM and SGLang call as they start. See `docs/serving.md`.

This module stands outside the package, so that nothing is imported unless FLYDSL_MOE is set.
"""

import os


def _is_on() -> bool:
    return os.environ.get("FLYDSL_MOE", "").lower() not in ("", "0", "false", "no", "off")


def vllm() -> None:
    if _is_on():
        from flydsl.kernels.integrations.vllm.hooks import install

        install()


def sglang() -> None:
    if _is_on():
        from flydsl.kernels.integrations.sglang.hooks import install

        install()
