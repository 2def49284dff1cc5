"""From a description of a graph to a plan that runs. Private: `atb_py` exports what users need."""
