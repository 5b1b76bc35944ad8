"""The decode kernels of Kimi-K3's attention: KDA, MLA, and the mix of residuals. See `docs/attention.md`."""
