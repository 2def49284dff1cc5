import subprocess
import sys
from pathlib import Path


def test_transformers_imports_from_the_root():
    """With an __init__.py, our kernels/ would be taken for Hugging Face's package of that name."""
    root = Path(__file__).parent.parent
    assert not (root / "kernels" / "__init__.py").exists()
    subprocess.run([sys.executable, "-c", "from transformers import LlamaForCausalLM"], cwd=root, check=True)
