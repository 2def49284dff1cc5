"""Ascend's launches that torch_npu's own operators can take, within the limits that its wheel documents.

A `lower_*` function emits the calls that stand for a launch, or gives False and emits nothing.
"""
