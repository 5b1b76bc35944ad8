"""DeepSeek-V4's attention at decode time."""
