"""The operations, one file each. Private: `atb_py` exports their Params."""
