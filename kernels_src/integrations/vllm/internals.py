"""All that the plugin takes from vLLM. Importing this checks that each is still there."""

from flydsl.kernels.integrations.engines import Engine

VLLM = Engine("vllm", tested="0.36.0", remedy="Install that version, or unset FLYDSL_MOE")
_MOE = "vllm.model_executor.layers.fused_moe"

# What vLLM offers to any plugin, and to any kernel for its experts.
envs = VLLM.find("vllm.envs")
current_config = VLLM.find("vllm.config:get_current_vllm_config")
logger = VLLM.find("vllm.logger:init_logger")("vllm.flydsl")  # it shows only the loggers under its own name
ActivationFormat = VLLM.find(f"{_MOE}.modular_kernel:FusedMoEActivationFormat")
ExpertsBase = VLLM.find(f"{_MOE}.modular_kernel:FusedMoEExpertsModular")
MethodBase = VLLM.find(f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase")
QuantConfig = VLLM.find(f"{_MOE}.config:FusedMoEQuantConfig")
AlreadySummed = VLLM.find(f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP")
SummedByDispatcher = VLLM.find(f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceDelegate")
Runner = VLLM.find(f"{_MOE}.runner.moe_runner:MoERunner")
make_kernel = VLLM.find(f"{_MOE}.oracle.base:make_moe_kernel", takes="moe_config experts_cls routing_tables")
padding_mask = VLLM.find(f"{_MOE}.router.base_router:get_moe_padding_mask", takes="num_tokens")
VLLM.find(
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply",
    takes="output hidden_states topk_weights topk_ids expert_tokens_meta apply_router_weight_on_input",
)
VLLM.find(
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply",
    takes="layer x topk_weights topk_ids shared_experts shared_experts_input",
)

# Its private code. The official list of back ends belongs to the platform, and only FP8 consults it.
RoutedExperts = VLLM.find(f"{_MOE}.routed_experts:RoutedExperts")
choose_method = VLLM.find(f"{_MOE}.routed_experts:RoutedExperts._get_quant_method", takes="prefix moe_config")
routing_tables = VLLM.find(f"{_MOE}.routed_experts:RoutedExperts._expert_routing_tables")
without_choosing_a_kernel = VLLM.find(
    "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection"
)
is_preprocessed = VLLM.find(f"{_MOE}.unquantized_fused_moe_method:is_weights_pre_processed")
loading = VLLM.find("vllm.model_executor.model_loader.utils")
finish_loading = VLLM.find("vllm.model_executor.model_loader.utils:finalize_model_weights", takes="model")
VLLM.find(f"{_MOE}.router.base_router:BaseRouter._compute_routing", takes="router_logits indices_type input_ids")
