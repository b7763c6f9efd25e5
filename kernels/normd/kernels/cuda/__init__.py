"""The CUDA back end. `tilings` and `launches` are pure, and `compiler` needs no card."""
