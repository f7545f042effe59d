"""Saved classifier directories: a versioned JSON manifest beside safetensors weights."""
