"""The bundle's file. VERSION_1 is what the first release wrote: it must open for ever, so never edit it."""

import copy
import dataclasses
import hashlib
import io
import json
import struct
import sys
import textwrap
import zipfile

import pytest
import torch
from mock_gpu import build_cuda, stand_in_for_the_cpu

import flydsl as fly
from flydsl import cli
from flydsl.ir import Options
from flydsl.runtime.bundles import archive
from flydsl.runtime.bundles.fingerprint import fingerprint

SOURCE = '''
    import dataclasses, enum, fractions, functools, math, types, typing, numpy, torch, flydsl as fly
    TABLE, ARRAY, TENSOR = {"key": [1.5, {2, 3}]}, numpy.ones(2), torch.ones(2)
    HALF, OPTIONS = fractions.Fraction(1, 2), types.SimpleNamespace(used=1, unused=1)

    class Mode(enum.IntEnum):
        FAST = 1

    class Pair(typing.NamedTuple):
        dtype: fly.DType
        size: int = 4

        @property
        def double(self):
            return 2 * self.size

    @dataclasses.dataclass(frozen=True)
    class Gain:
        factor: float = 2.0

        def __call__(self, value):
            return value * self.factor

    @fly.func
    def helper(value: fly.Tile, offset=1) -> fly.Tile:
        """Says nothing."""
        return value + offset if value > 0 else math.pi

    def make(enclosed):
        return functools.partial(lambda a: enclosed + a, 3)

    closure = make(7)

    @fly.kernel(threads=64)
    def affine(x, out, bias, n: int, scale: float, pair: fly.Constexpr, gain: fly.Constexpr):
        assert pair.size, f"{pair!r:>9} is {'empty'}"
        total = TABLE["key"][0] + float(ARRAY[0] + HALF) + TENSOR[0].item() + Mode.FAST + OPTIONS.used + closure()
        out[n] = gain(helper(x[0, pair.double])) * scale + total
'''
CODE = b"\x7fELF of a kernel"
CODE_NAME = "code/7cab496cee92d857353ac155e88e239b741b9ca98c864b4aab9b8dc7875a8eee"
VERSION_1 = {
    "format": "flydsl-bundle",
    "version": 1,
    "made_by": "0.1.0",
    "request": {"subjects": ["kept.py"], "targets": ["sm_90"], "tokens": "1-256", "imports": [], "disable": []},
    "kernels": [
        {
            "name": "kept.affine",
            "source": "1b7902039293bedc69002b7587bbe119b4596580d641187c6df45d68954f548c",
            "options": {"threads": 64, "blocks_per_sm": None, "dependent_launch": False},
            "target": "sm_90",
            "features": ["async_copy", "dependent_launch", "tma", "vector_atomics", "wgmma"],
            "arguments": {
                "x": {"tensor": "f32", "size_divisors": [1, 4], "stride_divisors": [4, None]}
                | {"aligned": True, "small": True, "aliases": "x"},
                "out": {"tensor": "f32", "size_divisors": [1], "stride_divisors": [None]}
                | {"aligned": False, "small": True, "aliases": "out"},
                "bias": {"constant": "None"},
                "n": {"scalar": "i32", "divisor": 1},
                "scale": {"scalar": "f32", "divisor": 1},
                "pair": {"constant": "<Pair>(bf16, 4)"},
                "gain": {"constant": "<Gain>(factor=2.0)"},
            },
            "symbol": "fly_affine",
            "threads": 64,
            "shared_bytes": 128,
            "dependent_launch": False,
            "slots": [
                *(["x", "pointer", "u64", 0], ["out", "pointer", "u64", 0]),
                *(["n", "value", "i32", 0], ["scale", "value", "f32", 0]),
                *(["x", "size", "i32", 0], ["x", "stride", "i32", 0], ["x", "size", "i32", 1]),
                ["out", "size", "i32", 0],
            ],
            "tensor_maps": [],
            "required_bytes": {"out": 8},
            "written": ["out"],
            "messages": [],
            "binary": CODE_NAME,
            "assembly": None,
        }
    ],
}
VERSION_1["kernels"].append(
    VERSION_1["kernels"][0]
    | {
        "name": "kept.other",
        "tensor_maps": [
            {"slot": 0, "offset": 0, "sizes": [[6, 4, 1], [None, 3, 1]], "strides": [[5, 4, 1]]}
            | {"box": [128, 8], "swizzle": 128}
        ],
        "messages": [{"location": ["kept.py", 3, 4, 9], "parts": ["sum", ["f32", [2]]], "is_failure": True}],
        "assembly": CODE_NAME,
    }
)

FIRST_OPTIONS = {"threads": 128, "blocks_per_sm": None, "dependent_launch": False, "max_registers": None}


def packed(manifest=VERSION_1, files=((CODE_NAME, CODE),)):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in (("manifest.json", json.dumps(manifest)), *files):
            file.writestr(name, content)
        file.comment = b"0" * 64
    body = buffer.getvalue()[:-64]
    return body + hashlib.sha256(body).hexdigest().encode()


def define(path, old="", new=""):
    path.write_text(text := textwrap.dedent(SOURCE).replace(old, new))
    exec(compile(text, str(path), "exec", dont_inherit=True), scope := {"__name__": "kept"})
    return scope


MADE_BEFORE_3_14 = pytest.mark.xfail(
    sys.version_info >= (3, 14),
    raises=fly.ToolchainError,
    reason="version 1 spells annotated classes otherwise on 3.14",
)


@MADE_BEFORE_3_14
def test_a_bundle_of_version_1_opens_whole_and_launches(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "kept.zip").write_bytes(packed())
    _, other = archive.read(path).entries
    assert other.program.tensor_maps[0].geometry([0, 0, 0, 0, 3, 16, 12]) == ([48, 3], [64])
    assert other.contract.messages == ((("kept.py", 3, 4, 9), ("sum", ("f32", (2,))), True),) and other.assembly == CODE
    assert cli.main(["build", "--list", str(path)]) == 0 and "2 kernels for sm_90" in capsys.readouterr().out

    monkeypatch.setenv("FLYDSL_BUNDLES", str(path))
    monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
    seen, kept = stand_in_for_the_cpu(build_cuda(tmp_path)[0], monkeypatch), define(tmp_path / "kept.py")
    x, out = torch.zeros(3, 16)[:, :12], torch.zeros(8)
    kept["affine"][2](x, out, None, 5, 0.5, kept["Pair"](fly.bf16), kept["Gain"]())
    assert list(seen.geometry) == [2, 1, 1, 64, 1, 1, 128] and seen.symbol == b"fly_affine"
    expected = struct.pack("PPifiiii", x.data_ptr(), out.data_ptr(), 5, 0.5, 3, 16, 12, 8)
    assert bytes(seen.parameters)[: seen.size] == expected


@pytest.mark.parametrize("version", [pytest.param(1, marks=MADE_BEFORE_3_14), 2])
def test_a_new_option_breaks_no_bundle(version, library, tmp_path, monkeypatch):
    later = dataclasses.make_dataclass("Options", [("cluster", int, 1)], bases=(Options,), frozen=True)
    for module in ("bundles.manifest", "launch.kernel"):
        monkeypatch.setattr(f"flydsl.runtime.{module}.Options", later)
    path = tmp_path / "kept.zip"
    path.write_bytes(packed(VERSION_1 | {"version": version}))
    monkeypatch.setenv("FLYDSL_BUNDLES", str(path))
    monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
    seen = stand_in_for_the_cpu(library, monkeypatch)
    kept = define(tmp_path / "kept.py")
    arguments = torch.zeros(3, 16)[:, :12], torch.zeros(8), None, 5, 0.5, kept["Pair"](fly.bf16), kept["Gain"]()
    before = seen.launches
    kept["affine"][2](*arguments)
    assert seen.launches == before + 1
    with pytest.raises(fly.ToolchainError, match=r"the options are .*cluster=2"):
        fly.Kernel(kept["affine"]._source, later(threads=64, cluster=2))[2](*arguments)

    # What a release with that option writes, one without it still reads, unless a kernel uses the option.
    plain, other = archive.read(path).entries
    clustered = dataclasses.replace(other, options=later(cluster=2))
    archive.write(path, archive.Bundle("", {}, [plain, clustered]))
    written = json.loads(zipfile.ZipFile(path).read("manifest.json"))["kernels"]
    assert written[0]["options"] == FIRST_OPTIONS | {"threads": 64}
    assert written[1]["options"] == FIRST_OPTIONS | {"cluster": 2}


def test_an_option_that_a_bundle_lacks_means_what_a_kernel_gets_by_default():
    assert fly.kernel(lambda x: None)._options == Options() == Options(**FIRST_OPTIONS)


def fingerprint_of(kept):
    return fingerprint([kept["affine"]._source.function, None, kept["Pair"](fly.bf16), kept["Gain"]()])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        *(("1.5", "2.5", True), ("{2, 3}", "{2, 4}", True), ("numpy.ones", "numpy.zeros", True)),
        *(("torch.ones", "torch.zeros", True), ("(1, 2)", "(1, 3)", True), ("(used=1", "(used=2", True)),
        *(("FAST = 1", "FAST = 2", True), ("2 * self.size", "3 * self.size", True), ("int = 4", "int = 5", True)),
        *(("value * self", "value / self", True), ("offset=1", "offset=1.0", True), ("math.pi", "math.e", True)),
        *(("make(7)", "make(8)", True), ("+ a, 3", "+ a, 4", True), ("enclosed + a", "enclosed - a", True)),
        *(
            ("unused=1", "unused=2", False),
            ("Says nothing", "Says more", False),
            ("import d", "\n# new\nimport d", False),
        ),
        *((") -> fly.Tile", ")", False), ("closure = make", "x = out = 1\nclosure = make", False)),
    ],
)
def test_a_fingerprint_follows_what_a_trace_could_read(tmp_path, old, new, matters):
    assert old in SOURCE
    assert (fingerprint_of(define(tmp_path / "new.py", old, new)) != VERSION_1["kernels"][0]["source"]) == matters


def test_a_file_that_was_edited_after_its_import_does_not_vouch_for_the_old_code(tmp_path):
    kept = define(tmp_path / "kept.py", "* scale", "/ scale")
    (tmp_path / "kept.py").write_text(textwrap.dedent(SOURCE))
    assert fingerprint_of(kept) != VERSION_1["kernels"][0]["source"]


def changed(**fields):
    manifest = copy.deepcopy(VERSION_1)
    manifest["kernels"][1] |= fields
    return packed(manifest)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot be read: No such file"),
        (b"", "is damaged: it is cut short, or is not a zip file"),
        (packed({"format": "flydsl-bundle", "version": 3}), "has format 3, and this flydsl reads up to 2: upgrade"),
        (packed(VERSION_1 | {"format": "other"}), "is not that of a flydsl bundle"),
        (packed([]), "manifest.json is not valid"),
        (packed(files=()), f"it lacks the file {CODE_NAME}"),
        (packed(files=[(CODE_NAME, CODE + b"!")]), f"{CODE_NAME} does not match its checksum"),
        (changed(threads="64"), "kernel 1 of manifest.json is not valid .*expected int"),
        (changed(slots=[["x", "size", "i32", 2]]), "x has no size 2"),
        (changed(slots=[["pair", "value", "i32", 0]]), "pair has no value"),
        (changed(arguments={"n": {"scalar": "i32", "divisor": 0}}), "expected at least 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_newer_bundle_is_refused_by_name(tmp_path, data, message):
    if data is not None:
        (tmp_path / "b.zip").write_bytes(data)
    with pytest.raises(fly.ToolchainError, match=rf"the bundle .*b\.zip .*{message}"):
        archive.read(tmp_path / "b.zip")


def test_no_flipped_byte_and_no_truncation_goes_unnoticed(tmp_path):
    whole, path = packed(), tmp_path / "b.zip"
    for place in range(len(whole)):
        for data in (whole[:place], whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]):
            path.unlink(missing_ok=True)  # overwriting waits for the disk
            path.write_bytes(data)
            with pytest.raises(fly.ToolchainError, match=r"b\.zip is damaged"):
                archive.read(tmp_path / "b.zip")
