"""Imports SGLang where its compiled operators, and torchvision's, cannot be loaded. Calling one is an error."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

MODELS = {"glm4_moe", "gpt_oss", "qwen3_moe"}


class Absent(ModuleType):
    """A package that has every name."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **named):
        raise NotImplementedError(f"{self.__name__} needs a GPU")


class AbsentKernels:
    """A finder and a loader."""

    def find_spec(self, name, *others):
        return ModuleSpec(name, self) if name.partition(".")[0] == "sgl_kernel" else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(AbsentKernels())
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")

# It would import several hundred others.
_models = Path(find_spec("sglang").origin).parent / "srt" / "models"
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({each.stem for each in _models.iterdir()} - MODELS)
os.environ.update(TORCHDYNAMO_DISABLE="1", TRITON_INTERPRET="1")

import sglang.srt.entrypoints.engine  # noqa: E402
import sglang.srt.models.registry  # noqa: E402, F401
