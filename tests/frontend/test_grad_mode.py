from concurrent.futures import ThreadPoolExecutor

import pytest

import amptutor as flow
from amptutor import is_grad_enabled
from tests.engine import minimizing, weights

OFF = {
    "set_grad_enabled": lambda: flow.set_grad_enabled(mode=False),
    "no_grad": flow.no_grad,
    "inference_mode": flow.inference_mode,
}


@pytest.fixture(autouse=True)
def restored():
    yield
    flow.set_grad_enabled(mode=True)


@pytest.fixture(params=OFF)
def off(request):
    return OFF[request.param]


def test_a_bare_call_changes_the_flag_and_the_change_stays():
    x = flow.ones(1, requires_grad=True)
    flow.set_grad_enabled(mode=False)
    assert not is_grad_enabled() and not (x * 2).requires_grad
    flow.set_grad_enabled(mode=True)
    assert is_grad_enabled() and (x * 2).requires_grad
    with pytest.raises(TypeError, match="True or False"):
        flow.set_grad_enabled(mode="off")


@pytest.mark.parametrize("before", [True, False])
def test_a_block_restores_on_exit_and_on_an_exception(off, before):
    flow.set_grad_enabled(mode=before)
    with off() as kept:
        assert not is_grad_enabled()
        with flow.enable_grad():
            assert is_grad_enabled()
        assert not is_grad_enabled()
    assert kept is not None and is_grad_enabled() is before
    with pytest.raises(KeyError), off():
        raise KeyError
    assert is_grad_enabled() is before


def test_a_stored_object_can_be_entered_again(off):
    stored = off()
    for _ in range(2):
        with stored:
            with stored:
                assert not is_grad_enabled()
            assert not is_grad_enabled()
        assert is_grad_enabled()


def test_a_decorator_acts_only_during_calls_and_allows_recursion(off):
    @off()
    def modes(depth):
        """The mode on the way back up."""
        return [*(modes(depth - 1) if depth else []), is_grad_enabled()]

    assert is_grad_enabled()
    assert modes(depth=2) == [False] * 3
    assert is_grad_enabled()
    assert (modes.__name__, modes.__doc__) == ("modes", "The mode on the way back up.")


def test_decorators_without_parentheses():
    assert flow.no_grad(is_grad_enabled)() is False
    assert flow.inference_mode(is_grad_enabled)() is False
    with flow.no_grad():
        assert flow.enable_grad(is_grad_enabled)() is True
        assert flow.inference_mode(mode=False)(is_grad_enabled)() is True


def test_a_generator_has_the_mode_only_while_its_body_runs(off):
    seen = []

    @off()
    def echo():
        try:
            seen.append(((yield is_grad_enabled()), is_grad_enabled()))
            yield
        except KeyError:
            yield is_grad_enabled()
        finally:
            seen.append(is_grad_enabled())

    generator = echo()
    assert next(generator) is False and is_grad_enabled()
    generator.send("sent")
    assert generator.throw(KeyError()) is False and is_grad_enabled()
    generator.close()
    assert seen == [("sent", False), False] and is_grad_enabled()


def test_each_thread_has_its_own_flag_and_starts_with_it_on():
    with ThreadPoolExecutor(max_workers=1) as other:
        with flow.no_grad():
            assert other.submit(is_grad_enabled).result()
        other.submit(flow.set_grad_enabled, mode=False).result()
        assert is_grad_enabled() and not other.submit(is_grad_enabled).result()


@pytest.mark.parametrize("amp", [None, flow.float16])
def test_inside_build_the_modes_stop_gradients(off, amp):
    model = weights(w=[2.0])

    def loss():
        with off():
            stopped = flow.amp.white_identity(model.w)
        return (stopped * model.w).sum()

    graph = minimizing(loss, model, flow.optim.SGD(model.parameters(), lr=0.25), amp=amp)
    with flow.no_grad():  # Around a call it does not stop the training.
        graph()
        assert not is_grad_enabled()
    assert model.w.tolist() == [1.5]
