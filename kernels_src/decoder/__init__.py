"""One rank's share of the whole Kimi-K3 decoder. See `docs/decoder.md`."""
