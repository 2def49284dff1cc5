"""Programs that keep a peer loaded. They run in the peer's environment, so they import nothing of atb_py."""
