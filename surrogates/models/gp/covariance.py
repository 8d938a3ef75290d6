"""How any GPyTorch kernel, ours or a user's, is evaluated and measures distance."""

import copy
import threading
from collections.abc import Iterator

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.settings import lazily_evaluate_kernels
from linear_operator import to_dense
from torch import Tensor

from surrogates.models.gp.kernels import KernelFamily
from surrogates.models.gp.transforms import Modulated, Transformed
from surrogates.numerics.chunking import get_chunk_size, map_chunks
from surrogates.preprocessing.encoding import Inputs

_settings_lock = threading.Lock()


def compute_covariance(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
    """The kernel's matrix. Kernels center their inputs on `x1`, so settings go there and queries in `x2`."""
    kernel, z1, z2 = apply_transforms(kernel, x1, x2)
    if isinstance(kernel, Modulated):
        return kernel.modulate(compute_covariance(kernel.base_kernel, z1, z2, diag), z1, z2, diag)
    if (
        kernel.active_dims is None
        and isinstance(kernel, KernelFamily)
        and not (diag or torch.is_grad_enabled())
    ):
        return kernel.compute_matrix(z1, z2)
    if kernel.active_dims is None and not any(kernel.sub_kernels()):
        return to_dense(kernel.forward(z1, z2, diag=diag))
    # Calling a kernel, as a sum does its terms, goes through GPyTorch's process-wide settings. And a lazy
    # evaluation unsets the kernel's active_dims while it runs, and for good if it is interrupted.
    with _settings_lock, lazily_evaluate_kernels(False):
        return to_dense(kernel(z1, z2, diag=diag))


def apply_transforms(kernel: Kernel, x1: Tensor, x2: Tensor) -> tuple[Kernel, Tensor, Tensor]:
    """The kernel inside any warp or rotation, and the rows as it sees them."""
    while isinstance(kernel, Transformed) and kernel.is_input_transform:
        x1, x2 = kernel.transform_both(x1, x2)
        kernel = kernel.base_kernel
    return kernel, x1, x2


def get_length_scales(kernel: Kernel, input_count: int, missing: float = torch.inf) -> Tensor | None:
    """One for each input; None unless the kernel has length scales, and at most one for each input.

    An input that the kernel ignores has infinity, and one that it uses without a length scale `missing`.
    """
    leaves = list(_iterate_leaves(kernel, np.arange(input_count)))
    owners = [(leaf, columns) for leaf, columns in leaves if leaf.has_lengthscale]
    if not owners or np.bincount(np.concatenate([columns for _, columns in owners])).max() > 1:
        return None
    length_scales = owners[0][0].lengthscale.new_full((input_count,), torch.inf)
    for _, columns in leaves:
        length_scales[columns] = missing
    for leaf, columns in owners:
        length_scales[columns] = leaf.lengthscale.detach()[0]
    return length_scales


def _iterate_leaves(kernel: Kernel, columns: np.ndarray) -> Iterator[tuple[Kernel, np.ndarray]]:
    """The innermost kernels, each with the columns that it sees."""
    if kernel.active_dims is not None and not isinstance(kernel, ScaleKernel):  # which shares its base's
        columns = columns[kernel.active_dims.tolist()]
    children = getattr(kernel, "kernels", [child for child in kernel.children() if isinstance(child, Kernel)])
    if kernel.has_lengthscale or not children:
        yield kernel, columns
    for child in children:
        yield from _iterate_leaves(child, columns)


def embed(kernel: Kernel, x: Tensor) -> Tensor:
    """Coordinates in which Euclidean distance is the kernel's, as far as it has one."""
    row_size = x.shape[1:].numel()
    if len(x) > get_chunk_size(row_size, x):  # a warp would otherwise make several copies of the table
        return map_chunks(lambda chunk: embed(kernel, chunk), row_size, x)
    length_scales = get_length_scales(kernel, x.shape[-1], missing=1.0)
    while isinstance(kernel, Transformed):
        x = kernel.transform(x, kernel.value)
        kernel = kernel.base_kernel
    return x if length_scales is None else x / length_scales


def adapt_user_kernel(kernel: Kernel, inputs: Inputs, x: Tensor) -> Kernel:
    """A copy of a user's kernel for the encoded inputs. Its `active_dims` count the user's own columns."""
    if kernel.batch_shape:
        raise ValueError("The kernel must have no batch_shape: each output gets a copy of its own.")
    kernel = copy.deepcopy(kernel).to(x)
    starts = np.cumsum([0] + [column.width for column in inputs.columns])
    for part in _iterate_selecting_parts(kernel):
        dims = part.active_dims.tolist()
        for j in dims:
            if not 0 <= j < len(inputs.columns):
                raise ValueError(
                    f"The kernel has active_dims {dims}, but X has {len(inputs.columns)} columns."
                )
            if not inputs.columns[j].width:
                raise ValueError(f"The kernel's active_dims name {inputs.names[j]!r}, which is constant.")
        part.active_dims = part.active_dims.new_tensor([i for j in dims for i in range(*starts[j : j + 2])])
    _constrain_to_priors(kernel)
    try:
        kernel(x[:2], diag=True)
    except RuntimeError as cause:
        raise ValueError(
            f"The kernel does not fit X, which has {x.shape[1]} columns once categories are one-hot and "
            f"constants dropped: {cause}"
        ) from None
    return kernel.to(x)


def _iterate_selecting_parts(kernel: torch.nn.Module) -> Iterator[Kernel]:
    """The outermost parts that have `active_dims`; a `ScaleKernel` shares those of the kernel inside it."""
    if getattr(kernel, "active_dims", None) is not None:
        yield kernel
    else:
        for child in kernel.children():
            yield from _iterate_selecting_parts(child)


def _constrain_to_priors(kernel: Kernel) -> None:
    """Constrain each parameter to its prior's support, if that is an interval, as a UniformPrior's is."""
    for path, owner, prior, get_value, set_value in list(kernel.named_priors()):
        name = "raw_" + path.rpartition(".")[2].removesuffix("_prior")
        if not (hasattr(prior.support, "upper_bound") and hasattr(owner, name) and set_value):
            continue
        value = get_value(owner).detach()
        low = torch.as_tensor(prior.support.lower_bound).to(value)
        high = torch.as_tensor(prior.support.upper_bound).to(value)
        given = owner.constraint_for_parameter_name(name)
        if given is not None:
            low, high = low.maximum(given.lower_bound), high.minimum(given.upper_bound)
        if (low >= high).any():
            raise ValueError(f"The support of the kernel's {path} does not overlap its constraint, {given}.")
        owner.register_constraint(name, Interval(low, high).to(value))
        set_value(owner, value.where((low < value) & (value < high), (low + high) / 2))
