"""Looking up rows of a table of embeddings, which may be packed as a gemm's weights are."""

import torch

from headrace_kernels import runtime
from headrace_kernels.gemm.packing import Packed
from headrace_kernels.runtime import ceil_div

Table = Packed | torch.Tensor


def embed(table: Table, ids: torch.Tensor) -> torch.Tensor:
    """In float32."""
    if isinstance(table, torch.Tensor):
        return table.index_select(0, ids).float()
    gpu = runtime.gpu_of(ids)
    if gpu is None:
        raise ValueError("a packed table needs a GPU")
    ids = ids.int().contiguous()
    out = ids.new_empty(len(ids), table.inputs, dtype=torch.float32)
    gpu.kernel("embed", table.dtype, **table.constants).launch(
        (len(ids), ceil_div(table.padded_inputs, 8 * 64), 1),
        256,
        out=out,
        ids=ids,
        codes=table.codes,
        scales=table.scales,
        order=table.order,
        width=table.inputs,
    )
    return out
