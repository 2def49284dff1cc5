#!/usr/bin/env bash
# Converts the given BERT models, by default those of `atb bench encoders`, for each peer that is installed.
# onnxruntime.sh and openvino.sh install them, and need no model for that.
. "$(dirname "$0")/common.sh"
[ $# -gt 0 ] || set -- sentence-transformers/all-MiniLM-L6-v2 bert-base-uncased

for peer in onnxruntime openvino; do
  [ -f "$peers/$peer/venv/.installed" ] || continue
  for model in "$@"; do
    convert "$peers/$peer/converted/$(basename "$model")" \
      "$peers/$peer/venv/bin/python" "$(dirname "$0")/encoder_for_$peer.py" "$model"
  done
done
