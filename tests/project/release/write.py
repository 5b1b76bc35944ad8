"""Wrote the data files of this folder into the current one, with release 0.1.0 and `public_api.py` on the path."""

import dataclasses
import json
import re
from pathlib import Path
from unittest import mock

import public_api
import torch
from examples.kimi_k3_layer import random_checkpoint

import flydsl
from flydsl import cli, kernels
from flydsl.runtime.tuning import tables, trial

RELEASE = Path(flydsl.__file__).parents[1]
torch.manual_seed(0)

# Of the classes that only the compiler makes, what the manual names is public.
pages = [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]
documented = set(re.findall(r"[.`](\w+)", " ".join(page.read_text() for page in pages)))
api = public_api.describe()
for name in list(api["names"]):
    *_, owner, member = ["", *name.split(".")]
    if owner in public_api.MADE_BY_THE_COMPILER - {"CompiledKernel"} and member not in documented:
        del api["names"][name]
del api["names"]["flydsl.DType.format"]  # the manual's is that of prepared experts
Path("api.jsonl").write_text("".join(f"{json.dumps([part, *item])}\n" for part in api for item in api[part].items()))

assert cli.main(["build", "mine.py:warm_up", "--target", "sm_90", "--tokens", "1-4", "-o", "mine.zip"]) == 0
subjects = "moe_route experts=8 topk=2", "latent_projection width=64 columns=64"
assert cli.main(["build", *subjects, "--target", "sm_90", "--tokens", "1", "-o", "shipped.zip"]) == 0


# There is no GPU here, so the times are made up. The largest variants win, which the heuristic would not choose.
def microseconds(self, names, replays):
    return 1000 / (int(names["threads"]) + int(names["columns"]))


with mock.patch("flydsl.cli.tune.gpu", lambda: torch.device("cpu")), mock.patch.object(trial.Trial, "microseconds", microseconds):
    shape = ["--shape", "width=300 dtype=bfloat16", "--tokens", "1,4", "--tag", "2025-01"]
    assert cli.main(["tune", "mine::double", "--import", "mine.py", *shape, "--output", "tuned.csv"]) == 0
for table in sorted(RELEASE.glob("kernels_src/tables/*.csv")):
    for row in tables.read_table(table)[::4]:
        tables.write_row(Path("tuned.csv"), dataclasses.replace(row, device="Some GPU", us=2.0, fallback_us=3.0))

sizes = {"hidden_dim": 64, "latent_dim": 64, "num_experts": 4, "intermediate_dim": 32, "shared_intermediate_dim": 32}
small = {"HIDDEN": 64, "LATENT": 64, "EXPERTS": 4, "INNER": 32, "SHARED": 32}
layer = kernels.KimiK3MoE(kernels.KimiK3MoEConfig(topk=2, **sizes))
with mock.patch.dict(random_checkpoint.__globals__, small):
    layer.load_state_dict(random_checkpoint())
inputs = [torch.randn(3, 64).bfloat16() for _ in range(2)]
saved = {"config": {"topk": 2, **sizes}, "state_dict": layer.state_dict(), "inputs": inputs, "output": layer(*inputs)}
torch.save(saved, "layer.pt")

w1, w2 = (kernels.mxfp4_quantize(torch.randn(4, *shape) / 8) for shape in ((64, 64), (64, 32)))
blocks = (torch.randn(2, 256, 128) / 8, torch.randn(2, 128, 128) / 8)
prepared = {
    "mxfp4": kernels.prepare_experts(w1[0], w2[0], w1[1], w2[1], w1_bias=torch.randn(4, 64), w2_bias=torch.randn(4, 64)),
    "fp8": kernels.prepare_experts(*(w.to(torch.float8_e4m3fn) for w in blocks), torch.rand(2, 2, 1) + 0.5, torch.rand(2, 1, 1) + 0.5),
    "bf16": kernels.prepare_experts(torch.randn(2, 64, 32).bfloat16() / 8, torch.randn(2, 32, 32).bfloat16() / 8),
}
saved = {}
for name, experts in prepared.items():
    x = torch.randn(3, experts.model_dim).bfloat16()
    routes = torch.rand(3, 2), torch.rand(3, experts.num_experts).argsort()[:, :2].int().contiguous()
    output = kernels.fused_moe(x, experts, *routes, activation="silu")
    saved[name] = {"whole": experts, "tensors": experts.tensors(), "layout": experts.layout, "x": x, "routes": routes, "output": output}
torch.save(saved, "experts.pt")
