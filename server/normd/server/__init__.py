"""The server: a supervisor, several gRPC front ends, and one engine that drives the device."""
