"""The worst error of float32 layer norm on hard inputs, normd's beside torch's, as a share of 1 + |y|.

python -m tests.benchmarks.accuracy --device cpu
"""

import argparse

import numpy as np
import torch

from normd.client import Client
from tests.reference import normal

SHAPE = (64, 4096)
INPUTS = {
    "standard normal": (normal(SHAPE), 1e-5),
    "mean 2,000": (normal(SHAPE, mean=2000), 1e-5),
    "mean 1,000,000": (normal(SHAPE, mean=1e6), 1e-5),
    "first value 1,000,000": (np.where(np.arange(SHAPE[1]) == 0, np.float32(1e6), normal(SHAPE)), 1e-5),
    "every value 1234.567": (np.full(SHAPE, 1234.567, np.float32), 1e-5),
    "magnitude 1e20": (normal(SHAPE, scale=1e20), 1e-5),
    "magnitude 5e37": (normal(SHAPE, scale=5e37), 1e-5),
    "magnitude 1e-25, eps 0": (normal(SHAPE, scale=1e-25), 0.0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    device = parser.parse_args().device
    client = Client.local(device)
    print("| input | normd | torch |\n| --- | ---: | ---: |")
    for name, (x, eps) in INPUTS.items():
        wide = x.astype(np.float64)
        want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + eps)
        theirs = torch.nn.functional.layer_norm(torch.from_numpy(x).to(device), SHAPE[1:], eps=eps).cpu().numpy()
        errors = (f"{(abs(y - want) / (1 + abs(want))).max():.0e}" for y in (client.layer_norm(x, eps=eps), theirs))
        print(f"| {name} | {' | '.join(errors)} |")


if __name__ == "__main__":
    main()
