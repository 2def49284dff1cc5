"""The operations for exchanges between processes."""
