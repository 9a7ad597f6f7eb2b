"""The default channel: a TCP handshake for each edge, then an encrypted stream or a gloo group."""
