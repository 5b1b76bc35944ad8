import dataclasses
import types

import pytest
import torch
from harness import python

import flydsl as fly
from flydsl.lowering.vendors import targets
from flydsl.runtime.launch import devices, properties

FN = torch.float8_e4m3fn
FNUZ = torch.float8_e4m3fnuz
USUAL_CARDS = {  # lanes, KiB of shared memory, FP8, bf16, multiprocessors
    "sm_70": (32, 96, FN, False, 80),
    "sm_80": (32, 163, FN, True, 108),
    "sm_86": (32, 99, FN, True, 82),
    "sm_89": (32, 99, FN, True, 128),
    "sm_90": (32, 227, FN, True, 132),
    "sm_100": (32, 227, FN, True, 148),
    "sm_120": (32, 99, FN, True, 170),
    "gfx942": (64, 64, FNUZ, True, 304),
    "gfx950": (64, 160, FN, True, 256),
}


@pytest.mark.parametrize("name", targets())
def test_a_name_and_the_emulator_stand_for_the_usual_card(name, monkeypatch):
    wave, kib, *rest = USUAL_CARDS[name]
    assert fly.properties(name) == fly.Properties(name, wave, kib << 10, targets()[name].features, *rest)
    monkeypatch.setenv("FLYDSL_TARGET", name)
    assert fly.properties() == fly.properties("cpu") == fly.properties(torch.device("cpu")) == fly.properties(name)


def test_a_feature_that_is_rolled_back_is_still_the_hardwares(monkeypatch):
    monkeypatch.setenv("FLYDSL_DISABLE", "tma")
    assert "tma" in fly.properties("sm_90").features and "tma" in fly.properties("cpu").features


def test_a_gpu_gives_its_own_figures(monkeypatch):
    """One that is newer than any target, and has less shared memory than any."""
    driver = types.SimpleNamespace(vendor="nvidia", architecture="sm_130", generation=130, shared_bytes=64 << 10)
    driver.reads = lambda target: True
    monkeypatch.setattr(devices, "_open", lambda device: devices.Gpu(driver))
    monkeypatch.setattr(properties, "_of_devices", {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(multi_processor_count=48))
    found = fly.properties("cuda:1")
    assert (found.target, found.multiprocessors, found.shared_bytes) == ("sm_120", 48, 64 << 10)
    assert "native_fp4" not in found.features
    assert fly.properties("sm_120").multiprocessors == 170


def test_a_gpu_with_no_index_is_the_current_one_each_time(monkeypatch):
    def open_gpu(device):
        generation = (80, 90)[device.index]
        facts = {"architecture": f"sm_{generation}", "generation": generation, "shared_bytes": 227 << 10}
        return devices.Gpu(types.SimpleNamespace(vendor="nvidia", reads=lambda target: True, **facts))

    monkeypatch.setattr(devices, "_open", open_gpu)
    monkeypatch.setattr(properties, "_of_devices", {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(multi_processor_count=48))
    for index, name in enumerate(["sm_80", "sm_90"]):
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        assert fly.target_of("cuda") == fly.properties("cuda").target == name


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_torch():
    found = fly.properties("cuda")
    assert found.target == fly.target_of("cuda")
    assert found.multiprocessors == torch.cuda.get_device_properties("cuda").multi_processor_count


def test_the_value_is_frozen_and_made_once():
    assert fly.properties("cpu") is fly.properties("cpu")
    with pytest.raises(dataclasses.FrozenInstanceError):
        fly.properties("cpu").wave = 1


def test_under_torch_compile():
    def read(x):
        own = fly.properties(x.device)
        other = fly.properties("gfx942")
        return x + own.multiprocessors + other.wave + ("tma" in own.features), other.native_fp8

    total, dtype = torch.compile(read, fullgraph=True, backend="eager")(torch.zeros(()))
    assert (total.item(), dtype) == (132 + 64 + 1, FNUZ)


def test_asking_imports_no_compiler(tmp_path):
    source = "import sys, flydsl; flydsl.properties(); print({'torch._dynamo', 'mlir'} & sys.modules.keys())"
    assert python(source, tmp_path).stdout == "set()\n"


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("sm_75", ValueError, "'sm_75' is neither a torch device nor one of the targets sm_70"),
        ("meta", ValueError, "not on meta"),
        (torch.zeros(1), TypeError, "takes a torch.device or a name, got Tensor"),
    ],
)
def test_a_bad_argument_is_named(where, error, message):
    with pytest.raises(error, match=message):
        fly.properties(where)
