"""The operators inside transformers, vLLM and SGLang. See `docs/serving.md`."""
