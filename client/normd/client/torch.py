"""torch modules and functions whose forward and backward passes run through a normd client."""

from normd.client._torch_convert import convert
from normd.client._torch_modules import LayerNorm, RMSNorm, layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm", "convert", "layer_norm", "rms_norm"]
