"""What every tiling is made of: specs, the struct and its bytes, and the platform."""
