"""The one-device programs of PyTorch's page of AMP examples. `m` is amptutor or PyTorch."""

import numpy as np


def make_model(m, device="cpu", seed=0):
    model = m.nn.Sequential(m.nn.Linear(6, 8), m.nn.Tanh(), m.nn.Linear(8, 3))
    rng = np.random.default_rng(seed)
    with m.no_grad():
        for parameter in model.parameters():
            parameter.copy_(m.tensor(rng.normal(0, 0.4, tuple(parameter.shape)), dtype=m.float32))
    return model.to(device)


def batches(m, device="cpu", count=6):
    rng = np.random.default_rng(1)
    for _ in range(count):
        pair = rng.normal(size=(8, 6)), rng.normal(size=(8, 3))
        yield tuple(m.tensor(array, dtype=m.float32, device=device) for array in pair)


def values(*models):
    return np.concatenate([p.detach().numpy().ravel() for m in models for p in m.parameters()])


def _setup(m, device):
    model = make_model(m, device)
    # The first steps overflow, so that skipping is compared too.
    scaler = m.amp.GradScaler(device, init_scale=2.0**19, growth_interval=3)
    return model, m.optim.SGD(model.parameters(), lr=0.1), scaler, m.nn.MSELoss()


def _autocast(m, device):
    return m.autocast(device_type=device, dtype=m.float16)


def _loop(m, device, clip=None, accumulated=1):
    model, optimizer, scaler, loss_fn = _setup(m, device)
    for number, (x, y) in enumerate(batches(m, device, 6 * accumulated), start=1):
        with _autocast(m, device):
            loss = loss_fn(model(x), y) / accumulated
        scaler.scale(loss).backward()
        if number % accumulated == 0:
            if clip is not None:
                scaler.unscale_(optimizer)
                clip(model.parameters())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return values(model), scaler.get_scale()


def typical(m, device):
    return _loop(m, device)


def clipping_by_norm(m, device):
    return _loop(m, device, lambda parameters: m.nn.utils.clip_grad_norm_(parameters, 0.3))


def clipping_by_value(m, device):
    return _loop(m, device, lambda parameters: m.nn.utils.clip_grad_value_(parameters, 0.05))


def accumulation(m, device):
    return _loop(m, device, accumulated=2)


def length(gradients):
    total = 0
    for gradient in gradients:
        total += gradient.pow(2).sum()
    return total.sqrt()


def plain_penalty(m, device):
    model, optimizer, _, loss_fn = _setup(m, device)
    for x, y in batches(m, device):
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        gradients = m.autograd.grad(outputs=loss, inputs=model.parameters(), create_graph=True)
        (loss + length(gradients)).backward()
        optimizer.step()
    return values(model), 1.0


def penalized_step(m, model, scaler, x, y):
    with _autocast(m, str(x.device)):
        loss = m.nn.functional.mse_loss(model(x), y)
    scaled = m.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
    inverse = 1.0 / scaler.get_scale()
    gradients = [gradient * inverse for gradient in scaled]
    with _autocast(m, str(x.device)):
        loss = loss + length(gradients)
    scaler.scale(loss).backward()
    return loss


def scaled_penalty(m, device):
    model, optimizer, scaler, _ = _setup(m, device)
    for x, y in batches(m, device):
        optimizer.zero_grad()
        penalized_step(m, model, scaler, x, y)
        scaler.step(optimizer)
        scaler.update()
    return values(model), scaler.get_scale()


def two_models(m, device):
    first, first_optimizer, scaler, loss_fn = _setup(m, device)
    second = make_model(m, device, seed=2)
    optimizers = first_optimizer, m.optim.SGD(second.parameters(), lr=0.01)
    first_optimizer.param_groups[0]["lr"] = 0.01
    for x, y in batches(m, device, 10):
        with _autocast(m, device):
            a, b = first(x), second(x)
            losses = loss_fn(2 * a + 3 * b, y), loss_fn(3 * a - 5 * b, y)
        scaler.scale(losses[0]).backward(retain_graph=True)
        scaler.scale(losses[1]).backward()
        scaler.unscale_(first_optimizer)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    return values(first, second), scaler.get_scale()


def product_function(m, device):
    class Product(m.autograd.Function):
        @staticmethod
        @m.amp.custom_fwd(device_type=device)
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a.mm(b)

        @staticmethod
        @m.amp.custom_bwd(device_type=device)
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad.mm(b.t()), a.t().mm(grad)

    return Product.apply


def float32_function(m, device):
    class Gram(m.autograd.Function):
        @staticmethod
        @m.amp.custom_fwd(device_type=device, cast_inputs=m.float32)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.t().mm(x)

        @staticmethod
        @m.amp.custom_bwd(device_type=device)
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return x.mm(grad + grad.t())

    return Gram.apply


def through_functions(m, model, x, y):
    device = str(x.device)
    with _autocast(m, device):
        hidden = product_function(m, device)(x, model[0].weight.t())
        gram = float32_function(m, device)(hidden)
        with m.autocast(device_type=device, dtype=m.float16, enabled=False):
            exact = hidden.float() @ model[2].weight.t()
        return m.nn.functional.mse_loss(exact, y) + gram.mean() / 8


def custom_functions(m, device):
    model, optimizer, scaler, _ = _setup(m, device)
    for x, y in batches(m, device):
        optimizer.zero_grad()
        scaler.scale(through_functions(m, model, x, y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return values(model), scaler.get_scale()


ALL = [
    *(typical, clipping_by_norm, clipping_by_value, accumulation),
    *(plain_penalty, scaled_penalty, two_models, custom_functions),
]
