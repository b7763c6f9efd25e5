"""What both ends agree on, free of I/O. Only `messages` and `framing` know of protobuf."""
