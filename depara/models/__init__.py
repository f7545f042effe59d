"""Load models from specs, trace their layers and capture layer outputs."""
