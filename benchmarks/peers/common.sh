# What the peers' scripts share. Each script takes the names of models, and skips the work that is already done.
set -euo pipefail
python=${PYTHON:-.venv/bin/python}
peers=${PEERS_DIR:-.peers}  # what `atb bench model` takes as --peers
mkdir -p "$peers"

# Several of these tools report their use unless told not to.
export CI=true NNCF_CI=1 ORT_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1

# checkpoint MODEL: prints its folder, after a download if need be.
checkpoint() {
  $python -c 'import sys, atb_py.models.checkpoints.hub as hub; print(hub.find_folder(sys.argv[1]))' "$1"
}

# environment FOLDER PACKAGE...: the converters pin different releases of transformers, so each has its own.
environment() {
  [ ! -f "$1/.installed" ] || return 0
  $python -m venv "$1"
  # torch goes in first, or a dependency would bring in whichever release is newest.
  "$1/bin/pip" install --quiet --no-compile torch==2.13.0
  "$1/bin/pip" install --quiet --no-compile torch==2.13.0 "${@:2}"
  # optimum-intel asks for a torchvision, which cannot be imported beside a CPU build of torch.
  "$1/bin/pip" uninstall --quiet --yes torchvision 2>/dev/null
  touch "$1/.installed"
}

# convert TARGET COMMAND...: the command is given a path to write. An interrupted one leaves no target.
convert() {
  [ ! -e "$1" ] || return 0
  mkdir -p "$(dirname "$1")"
  rm -rf "$1.part"
  "${@:2}" "$1.part"
  mv "$1.part" "$1"
}
