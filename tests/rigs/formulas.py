"""For the formulas that stand in for a vendor's kernels."""

import torch


class BeyondLimits(AssertionError):
    pass


def require(condition, limit):
    if not condition:
        raise BeyondLimits(limit)


def gradients(function, inputs, upstream):
    """Of a formula, in fp32. Autograd is switched off beneath a dispatch mode."""
    keys = torch._C.DispatchKey
    excluded = (
        torch._C._dispatch_tls_local_exclude_set().remove(keys.AutogradFunctionality).remove(keys.ADInplaceOrView)
    )
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        leaves = [t.detach().float().requires_grad_() for t in inputs]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):  # not checkpointing's
            return torch.autograd.grad(function(*leaves), leaves, upstream.float())
