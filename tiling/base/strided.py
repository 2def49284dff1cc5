"""Simplifies the loop over tensors of one shape and any strides."""

from atb_py.tiling.base.spec import TensorSpec


def merge_axes(*specs: TensorSpec) -> list[TensorSpec]:
    """The same elements in the same order, over as few axes as all the strides allow (at least one)."""
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(specs[0].shape):
        if size == 1:
            continue
        steps = [spec.strides[axis] for spec in specs]
        if sizes and strides[-1] == [step * size for step in steps]:
            sizes[-1] *= size
            strides[-1] = steps
        else:
            sizes.append(size)
            strides.append(steps)
    if not sizes:
        return [TensorSpec((1,), spec.dtype) for spec in specs]
    return [TensorSpec(sizes, spec.dtype, [steps[i] for steps in strides]) for i, spec in enumerate(specs)]
