"""The operators. Each is a program in the language, and uses only its public names. See `docs/operators.md`."""

import sys as _sys

from flydsl.kernels.activations import GELU, ReLU2, SiLU, SiTU, SwiGLU
from flydsl.kernels.attention.kda import kda_decode
from flydsl.kernels.attention.mla import mla_decode
from flydsl.kernels.attention.residuals import attn_res
from flydsl.kernels.decoder.caches import KimiK3Caches
from flydsl.kernels.decoder.config import KimiK3Config
from flydsl.kernels.decoder.model import KimiK3Decoder
from flydsl.kernels.deepseek.decode import sparse_mla_decode
from flydsl.kernels.deepseek.insert import qnorm_rope_kv_insert
from flydsl.kernels.dense.latent_projection import kimi3_latent_projection_add3
from flydsl.kernels.experts.moe import batched_moe, fused_moe
from flydsl.kernels.experts.prepared import PreparedExperts, prepare_experts
from flydsl.kernels.formats.checkpoints import (
    QuantizedWeights,
    from_awq,
    from_compressed_tensors,
    from_gptq,
    from_modelopt,
)
from flydsl.kernels.formats.mxfp4 import mxfp4_dequantize, mxfp4_quantize
from flydsl.kernels.formats.shuffles import e8m0_shuffle, shuffle_scale_a16w4, shuffle_weight, shuffle_weight_a16w4
from flydsl.kernels.kimi_k3.config import KimiK3MoEConfig
from flydsl.kernels.kimi_k3.handoff import kimi_k3_mxfp4_expert_handoff, kimi_k3_mxfp4_expert_stages
from flydsl.kernels.kimi_k3.layer import KimiK3MoE
from flydsl.kernels.kimi_k3.request import (
    KimiK3MXFP4ExpertMode,
    KimiK3MXFP4ExpertRequest,
    KimiK3MXFP4W13Layout,
    kimi_k3_mxfp4_expert_mode,
    supports_kimi_k3_mxfp4_expert_handoff,
)
from flydsl.kernels.kimi_k3.result import KimiK3MXFP4ExpertResult
from flydsl.kernels.kimi_k3.route import (
    KimiK3RouteSortDispatch,
    kimi_k3_b1_route_sort,
    kimi_k3_route_sort_dispatch,
    supports_kimi_k3_b1_route_sort,
)
from flydsl.kernels.routing.ops import moe_route, moe_route_sort, moe_sorting

__all__ = [
    "GELU",
    "KimiK3Caches",
    "KimiK3Config",
    "KimiK3Decoder",
    "KimiK3MXFP4ExpertMode",
    "KimiK3MXFP4ExpertRequest",
    "KimiK3MXFP4ExpertResult",
    "KimiK3MXFP4W13Layout",
    "KimiK3MoE",
    "KimiK3MoEConfig",
    "KimiK3RouteSortDispatch",
    "PreparedExperts",
    "QuantizedWeights",
    "ReLU2",
    "SiLU",
    "SiTU",
    "SwiGLU",
    "attn_res",
    "batched_moe",
    "e8m0_shuffle",
    "from_awq",
    "from_compressed_tensors",
    "from_gptq",
    "from_modelopt",
    "fused_moe",
    "kda_decode",
    "kimi3_latent_projection_add3",
    "kimi_k3_b1_route_sort",
    "kimi_k3_mxfp4_expert_handoff",
    "kimi_k3_mxfp4_expert_mode",
    "kimi_k3_mxfp4_expert_stages",
    "kimi_k3_route_sort_dispatch",
    "mla_decode",
    "moe_route",
    "moe_route_sort",
    "moe_sorting",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "prepare_experts",
    "qnorm_rope_kv_insert",
    "shuffle_scale_a16w4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
    "sparse_mla_decode",
    "supports_kimi_k3_b1_route_sort",
    "supports_kimi_k3_mxfp4_expert_handoff",
]

# Pickles that the first release wrote look for Kimi-K3's classes in modules with these names.
for _name in ("layer", "request", "result", "route"):
    _sys.modules[f"{__name__}.kimi_k3_{_name}"] = _sys.modules[f"{__name__}.kimi_k3.{_name}"]
