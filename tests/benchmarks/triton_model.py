"""Layer norm for Triton Inference Server's Python back end, with one launch for each dynamic batch."""

import os

import numpy as np
import torch
import triton_python_backend_utils as backend
from torch.utils.dlpack import from_dlpack, to_dlpack


class TritonPythonModel:
    def initialize(self, arguments):
        torch.set_num_threads(1)
        self.weight, self.bias = torch.from_numpy(np.load(os.environ["WEIGHTS"])).to(os.environ["DEVICE"])

    def execute(self, requests):
        # Through DLPack, since this back end's conversions predate NumPy 2.
        xs = [from_dlpack(backend.get_input_tensor_by_name(request, "x").to_dlpack()) for request in requests]
        x = (torch.cat(xs) if len(xs) > 1 else xs[0]).to(self.weight.device)
        y = torch.nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias).cpu()
        parts = y.split([len(each) for each in xs])
        return [backend.InferenceResponse([backend.Tensor.from_dlpack("y", to_dlpack(part))]) for part in parts]
