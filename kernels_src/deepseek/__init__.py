"""DeepSeek-V4's attention at decode time. `insert.py` and `decode.py` are the two operators' entries."""
