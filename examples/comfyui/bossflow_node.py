"""Copy this file into ComfyUI's custom_nodes folder."""

from bossflow.integrations.comfyui import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS"]
