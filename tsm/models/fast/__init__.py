"""The fused, replayed and folded paths, which compute what the plain modules do."""
