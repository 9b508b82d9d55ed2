"""Prune a small network to 2:4, and see its products run on sparse tensor cores: `python examples/sparse_weights.py`.

It uses an NVIDIA GPU if there is one, and otherwise the emulator.
"""

import torch

import tilecast

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)).to(torch.bfloat16)
x = torch.randn(16, 256, dtype=torch.bfloat16)
options = {"target": "cuda"} if torch.cuda.is_available() else {"target": "sm_90a", "device": "emulator"}

dense = tilecast.compile(net, (x,), **options)
sparse = tilecast.compile(tilecast.prune_to_2_of_4(net), (x,), **options)

for module in (dense, sparse):
    print(f"{module.weight_bytes:,} bytes of weights:", *(dispatch.name for dispatch in module.dispatches))
with torch.no_grad():
    torch.testing.assert_close(sparse(x), net(x), rtol=2e-2, atol=2e-2)
print("The sparse module agrees with the pruned network.")
