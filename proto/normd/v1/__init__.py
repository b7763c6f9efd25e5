"""The `normd.v1` protocol: `normd.proto` and the stubs generated from it."""
