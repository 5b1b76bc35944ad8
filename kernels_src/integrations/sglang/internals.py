"""All that the plugin takes from SGLang. Importing this checks that each is still there."""

from flydsl.kernels.integrations.engines import Engine

SGLANG = Engine("sglang", tested="1.0.1", remedy="Install that version, or unset FLYDSL_MOE")
_MOE = "sglang.srt.layers.moe"

HookRegistry = SGLANG.find("sglang.srt.plugins.hook_registry:HookRegistry")
HookType = SGLANG.find("sglang.srt.plugins.hook_registry:HookType")
context = SGLANG.find("sglang.srt.runtime_context")
is_set = SGLANG.find("sglang.srt.utils:get_bool_env_var")
is_cpu = SGLANG.find("sglang.srt.utils:is_cpu")
chosen_backend = SGLANG.find(f"{_MOE}.utils:get_moe_runner_backend")
all_to_all_backend = SGLANG.find(f"{_MOE}.utils:get_moe_a2a_backend")
CombineInput = SGLANG.find(f"{_MOE}.token_dispatcher:StandardCombineInput")
FusedMoE = SGLANG.find(f"{_MOE}.fused_moe_triton.layer:FusedMoE")
TopK = SGLANG.find(f"{_MOE}.topk:TopK")
SGLANG.find("sglang.srt.layers.quantization.base_config:FusedMoEMethodBase.apply", takes="layer dispatch_output")


def _hooked(path: str, takes: str = "") -> str:
    """As the registry spells it. The registry would only log that a target is missing."""
    SGLANG.find(path, takes)
    return path.replace(":", ".")


# SGLang has a registry of runners too, but its methods ignore or reject a name that they do not know.
MAKE_LAYER = _hooked(f"{_MOE}.fused_moe_triton.layer:FusedMoE.__init__")
SELECT_EXPERTS = _hooked(f"{_MOE}.topk:select_experts", takes="hidden_states router_logits topk_config")
LOAD_MODEL = _hooked("sglang.srt.model_executor.model_runner:ModelRunner.load_model")
