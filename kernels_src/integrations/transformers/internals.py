"""All else that the adapter takes from transformers. Importing this checks that each is still there."""

from flydsl.kernels.integrations.engines import Engine

TRANSFORMERS = Engine(
    "transformers",
    tested="5.27.1",
    remedy="Only experts of 16 bits are served, and they are checked at their first use",
)

FP8Registry = TRANSFORMERS.find("transformers.integrations.finegrained_fp8:FP8ExpertsInterface")
Mxfp4Config = TRANSFORMERS.find("transformers:Mxfp4Config")
open_checkpoint = TRANSFORMERS.find("safetensors:safe_open")
Model = TRANSFORMERS.find("transformers:PreTrainedModel")
post_init = TRANSFORMERS.find("transformers:PreTrainedModel.post_init")
save = TRANSFORMERS.find("transformers:PreTrainedModel.save_pretrained")
switch = TRANSFORMERS.find("transformers:PreTrainedModel.set_experts_implementation", takes="experts_implementation")

# Its private code. It has no hook in loading, and no way to add to a quantiser that exists.
modeling = TRANSFORMERS.find("transformers.modeling_utils")
choose_quantizer = TRANSFORMERS.find("transformers.modeling_utils:get_hf_quantizer", takes="config quantization_config")
finish_loading = TRANSFORMERS.find("transformers:PreTrainedModel._finalize_model_loading", takes="model loading_info")
conversions_of = TRANSFORMERS.find("transformers.conversion_mapping:get_model_conversion_mapping")
rename = TRANSFORMERS.find("transformers.core_model_loading:rename_source_key", takes="meta_state_dict")
Converter = TRANSFORMERS.find("transformers.core_model_loading:WeightConverter")
