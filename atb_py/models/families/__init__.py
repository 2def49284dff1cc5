"""What each kind of model computes. A file here defines one by hand; `traced` takes any other from transformers."""
