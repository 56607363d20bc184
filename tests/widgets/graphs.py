"""A small training graph for the tests of views. Notebooks under test import it too."""

import amptutor as flow


def digits_graph(*, amp=flow.float16, scaled=True):
    """An MLP for the digits, always with the same weights, whose scaler soon has much to show."""
    flow.manual_seed(0)
    model = flow.models.MLP([64, 32, 10])
    sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    warmup = flow.optim.lr_scheduler.WarmUpLR(
        sgd, warmup_factor=0.1, warmup_iters=30, warmup_method="linear"
    )
    scaler = flow.amp.GradScaler(init_scale=2.0**22, growth_interval=10) if scaled else None
    loss = flow.nn.functional.cross_entropy
    return flow.nn.TrainGraph(model, loss, sgd, lr_sch=warmup, scaler=scaler, amp=amp)
