#!/usr/bin/env bash
# Installs OpenVINO GenAI, and converts the given models for it.
. "$(dirname "$0")/common.sh"
home=$peers/openvino

environment "$home/venv" openvino-genai==2026.4.1.0 optimum-intel==2.2.0 nncf==3.4.0 transformers==5.5.4

for model in "$@"; do
  folder=$(checkpoint "$model")
  for weights in fp16 int8 "int4 --group-size 64 --sym --ratio 1.0"; do
    convert "$home/converted/$(basename "$model")/${weights%% *}" \
      "$home/venv/bin/optimum-cli" export openvino -m "$folder" --task text-generation-with-past --weight-format $weights
  done
done
