"""diffusers: bare U-Nets, whole pipelines, and a scheduler that runs a plan."""
