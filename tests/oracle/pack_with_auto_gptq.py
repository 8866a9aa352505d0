"""Runs in auto-gptq's own environment: quantizes fresh layers, and saves what it makes of them."""

import itertools
import sys

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from auto_gptq.quantization import GPTQ
from safetensors.torch import save_file

INPUTS, OUTPUTS = 256, 96

torch.manual_seed(0)
torch.cuda.synchronize = lambda: None  # it calls this even on a CPU
tensors = {}
for bits, group, symmetric, act_order in itertools.product(
    (2, 3, 4, 8), (32, 96, -1), *[(False, True)] * 2
):
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    solver = GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=symmetric)
    solver.add_batch(torch.randn(1, 512, INPUTS) * torch.rand(INPUTS), None)
    scales, zeros, groups = solver.fasterquant(group_size=group, actorder=act_order)
    packed = QuantLinear(bits, group, INPUTS, OUTPUTS, bias=False)
    packed.pack(layer, scales, zeros, groups)

    name = f"{bits}-{group}-{symmetric}-{act_order}"
    tensors |= {f"{name}.{part}": tensor for part, tensor in packed.state_dict().items()}
    tensors[f"{name}.expected"] = layer.weight.detach()  # the solver leaves them on its grid
save_file(
    {name: tensor.contiguous() for name, tensor in tensors.items()},
    sys.argv[1] + "/model.safetensors",
)
