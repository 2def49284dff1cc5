#!/usr/bin/env bash
# Installs ONNX Runtime GenAI, and converts the given models for it.
. "$(dirname "$0")/common.sh"
home=$peers/onnxruntime

environment "$home/venv" onnxruntime-genai==0.18.0 onnxruntime==1.32.0 onnx onnx-ir transformers

# build CHECKPOINT PRECISION OPTION... OUT. Without prune_lm_head, a prefill computes the logits of every position.
build() {
  "$home/venv/bin/python" -P -m onnxruntime_genai.models.builder -i "$1" -p "$2" -e cpu -c "$home/cache" -o "${@: -1}" \
    --extra_options prune_lm_head=true hf_token=false "${@:3:$#-3}"
}

for model in "$@"; do
  folder=$(checkpoint "$model")
  converted=$home/converted/$(basename "$model")
  convert "$converted/fp32" build "$folder" fp32
  for block in 32 64; do
    for weights in int8 int4; do
      convert "$converted/$weights-block$block" build "$folder" $weights block_size=$block accuracy_level=4
    done
  done
done
