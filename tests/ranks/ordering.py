"""What the ranks do for test_gradient_order."""

import accel


def of_each_batch(job):
    """The names of the parameters, as their gradients arrive."""
    model, orders = job.model(), []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: orders[-1].append(name))
    accel.patch_all(strict=True, **job.patches)
    try:
        for index in range(len(job.contents)):
            orders.append([])
            job.loss(model, job.batch(index), True).backward()
    finally:
        accel.unpatch_all()
    return orders
