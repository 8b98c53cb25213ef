"""The ways in which real models call their units."""

import dataclasses
import threading
import types

import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def experts():
    def forward(self, x, rank):
        return self.head((self.first, self.second)[rank % 2](x))

    return net(forward, first=linear(), second=linear(), idle=linear(), head=linear(4, 1))


@pytest.mark.ranks(1, 2, 3, links=LINKS)
@pytest.mark.parametrize("units", [[], ["inner"]])
def test_ranks_use_different_parameters_of_one_unit(units):
    def build():
        return net(lambda self, x, rank: self.inner(self.before(x), rank), before=linear(), inner=experts())

    Twins(build, units).train(lambda model, x, rank: energy(model(x, rank)))


@pytest.mark.ranks(4)
def test_replicas_use_different_parameters():
    twins = Twins(experts, [], mesh=hp.init_device_mesh("cpu", (2, 2)))
    twins.train(lambda model, x, rank: energy(model(x, rank // 2)))


@pytest.mark.ranks(2, links=LINKS)
def test_one_rank_uses_none_of_a_units_weights():
    def build():
        inner = net(lambda self, x, rank: self.layer(x) if rank else x * 2, layer=block())
        return net(lambda self, x, rank: self.b(self.inner(self.a(x), rank)), a=block(), inner=inner, b=block())

    Twins(build, ["a", "inner", "b"]).train(lambda model, x, rank: energy(model(x, rank)))


@pytest.mark.ranks(2, links=LINKS)
def test_one_rank_discards_the_output_of_a_unit():
    def forward(self, x, rank):
        x = self.a(x)
        side = self.b(x)
        return self.head(x + side if rank else x)

    Twins(lambda: stack(forward)).train(lambda model, x, rank: energy(model(x, rank)))


@pytest.mark.ranks(1, 2, backends=("torch",))  # value_and_grad gives zeros in one process too
def test_a_weight_that_no_rank_used_does_not_decay():
    twins = Twins(experts, [])
    optimizers = [
        framework().optim.AdamW(model.parameters(), weight_decay=0.5) for model in (twins.plain, twins.sharded)
    ]
    before = values(twins.plain.idle.weight)
    for step in range(3):
        twins.expected(lambda model, rank, step=step: energy(model(batch(rank, step), rank)))
        gradients(twins.sharded, lambda model, step=step: energy(model(batch(hp.get_rank(), step), hp.get_rank())))
        for optimizer in optimizers:
            optimizer.step()
    assert twins.sharded.idle.weight.grad is None
    close(hp.full_tensor(twins.sharded.idle.weight), before, tolerance=0)
    twins.check_weights()


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("reshard", [True, False])
def test_a_forward_without_gradients_at_any_point(reshard):
    twins = Twins(reshard_after_forward=reshard)

    def evaluate():
        with no_grad():
            close(twins.sharded(batch(9)), twins.plain(batch(9)))

    def loss_of(model, rank):
        loss = energy(model(batch(rank)))
        with no_grad():
            model(batch(8))
        return loss

    for _ in range(3):
        evaluate()
        _, grads = gradients(twins.sharded, lambda model: loss_of(model, hp.get_rank()))
        evaluate()
        twins.update(grads, twins.expected(loss_of))
    twins.check_weights()


@pytest.mark.ranks(1, 2, backends=("torch",), links=LINKS)
def test_inference_mode_before_and_between_steps():
    twins = Twins()
    for _ in range(2):
        with framework().inference_mode():
            close(twins.sharded(batch(9)), twins.plain(batch(9)))
        twins.train(steps=1)


@pytest.mark.ranks(1, 3, links=LINKS)
@pytest.mark.parametrize("root", [True, False])
def test_two_forwards_then_one_backward(root):
    twins = Twins(units=("a", "b", "head"), root=root)
    twins.train(lambda model, x, rank: energy(model(x) * model(x * 2)))


@pytest.mark.ranks(2, links=LINKS)
def test_a_forward_whose_result_is_dropped():
    Twins().train(lambda model, x, rank: [energy(model(x * scale)) for scale in (1, 2, 3)][1])


@pytest.mark.ranks(1, 3, links=LINKS)
@pytest.mark.parametrize("reshard", [True, False])
def test_a_unit_called_twice(reshard):
    def forward(self, x):
        return self.head(self.a(self.a(self.b(self.a(x)))))

    Twins(lambda: stack(forward), reshard_after_forward=reshard).train()


@pytest.mark.ranks(2, links=LINKS)
def test_the_order_of_units_changes_between_steps():
    twins = Twins(lambda: stack(lambda self, x, order: self.head(getattr(self, order[1])(getattr(self, order[0])(x)))))
    for order in ("ab", "ba", "aa", "bb", "ab"):
        twins.train(lambda model, x, rank, order=order: energy(model(x, order)), steps=1)


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)  # value_and_grad runs both passes in one call
def test_backward_from_another_thread_and_twice_through_one_graph():
    twins = Twins()
    for step in range(3):
        twins.sharded.zero_grad()
        loss = energy(twins.sharded(batch(hp.get_rank(), step))) / 2
        thread = threading.Thread(target=loss.backward, kwargs={"retain_graph": True})
        thread.start()
        thread.join()
        loss.backward()
        grads = {name: p.grad for name, p in twins.sharded.named_parameters()}
        twins.update(grads, twins.expected(lambda model, rank, step=step: energy(model(batch(rank, step)))))


@pytest.mark.ranks(2, links=LINKS)
def test_a_step_from_another_thread():
    twins, failures = Twins(), []

    def train():
        try:
            twins.train()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert not failures


@pytest.mark.ranks(2, links=LINKS)
def test_gradients_of_the_input_alone(platform):
    twins = Twins()
    for model in (twins.sharded, twins.plain):
        x = platform.modules.new_parameter(batch(hp.get_rank()))
        model.found = [platform.autograd.value_and_grad(lambda model=model, x=x: energy(model(x)), [x])[1][0]]
    close(twins.sharded.found[0], twins.plain.found[0])
    twins.train()


class Failing:
    def forward(self, x):
        return (x * 1,)

    def backward(self, grad):
        raise ArithmeticError("planted")


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("where", ["forward", "inner forward", "backward"])
def test_a_step_after_an_exception(platform, where):
    def inner(self, x, fault):
        x = self.layer(x)
        if fault == "inner forward":
            raise ArithmeticError("planted")
        return x

    def forward(self, x, fault=None):
        x = self.a(x, fault)
        if fault == "forward":
            raise ArithmeticError("planted")
        if fault == "backward":
            (x,) = platform.autograd.apply(Failing(), [x])
        return self.head(self.b(x))

    twins = Twins(lambda: net(forward, a=net(inner, layer=block()), b=block(), head=linear()))
    for _ in range(2):
        with pytest.raises((ArithmeticError, RuntimeError), match="planted"):
            gradients(twins.sharded, lambda model: energy(model(batch(0), where)))
        twins.train(steps=2)


@dataclasses.dataclass
class Output:
    value: object


@pytest.mark.ranks(2, links=LINKS)
@pytest.mark.parametrize("kind", ["dict", "dataclass", "object", "closure"])
def test_a_unit_returns_any_object(kind):
    wrap, unwrap = {
        "dict": (lambda x: {"deep": [x]}, lambda out: out["deep"][0]),
        "dataclass": (Output, lambda out: out.value),
        "object": (lambda x: types.SimpleNamespace(value=x), lambda out: out.value),
        "closure": (lambda x: lambda: x, lambda out: out()),
    }[kind]

    def build():
        inner = net(lambda self, x: wrap(self.layer(x)), layer=block())
        return net(lambda self, x: wrap(self.b(unwrap(self.a(x)))), a=inner, b=block())

    Twins(build).train(lambda model, x, rank: energy(unwrap(model(x))))


@pytest.mark.ranks(1, 2, links=LINKS)
def test_a_loss_kept_on_the_module():
    def inner(self, x):
        output = self.layer(x)
        self.kept = [energy(self.router(output)) + energy(self.router.weight)]
        return output

    def build():
        return net(lambda self, x: self.b(self.a(x)), a=net(inner, layer=block(), router=linear()), b=block())

    Twins(build).train(lambda model, x, rank: energy(model(x)) + model.a.kept.pop())


@pytest.mark.ranks(1, 2, links=LINKS)
def test_an_output_changed_in_place():
    def forward(self, x):
        y = self.a(x)
        y += x
        z = self.b(y[None])
        z *= 2
        return z

    Twins(lambda: net(forward, a=linear(), b=linear())).train()


@pytest.mark.ranks(1, 2, links=LINKS)
def test_a_unit_returns_its_weight():
    def build():
        table = net(lambda self: self.rows, rows=parameter(3, 4))
        return net(lambda self, x: self.b(x * self.a()), a=table, b=block())

    Twins(build).train()


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("root", [True, False])
def test_a_wholly_frozen_unit_passes_gradients_on_and_can_be_unfrozen(root):
    def build():
        model = stack()
        freeze(model.b)
        return model

    twins = Twins(build, ("a", "b", "head"), root=root).train()
    freeze(twins.plain.b, False)
    freeze(twins.sharded.b, False)
    twins.train()


@pytest.mark.ranks(1, 3, links=LINKS)
def test_hooks_from_before_sharding_see_the_whole_reduced_gradient(platform):
    shapes = set()

    def normalise(grad):
        shapes.add(tuple(grad.shape))
        return grad / (energy(grad) + 1)

    def build():
        model = stack()
        model.a.up.weight.register_hook(normalise)
        return model

    Twins(build).train()
    assert shapes == {(5, 4)}


@pytest.mark.ranks(2, backends=("torch",))
def test_a_hook_that_steps_the_optimizer_during_backward():
    def step(parameter):
        parameter.data.sub_(0.1 * parameter.grad)

    twins = Twins(root=False, units=())
    for p in twins.sharded.parameters():
        p.register_post_accumulate_grad_hook(step)
    for module in (twins.sharded.a, twins.sharded.b, twins.sharded):
        hp.fully_shard(module)
    for number in range(3):
        gradients(twins.sharded, lambda model, number=number: energy(model(batch(hp.get_rank(), number))))
        sgd_step(twins.plain, twins.expected(lambda model, rank, number=number: energy(model(batch(rank, number)))))
        hp.barrier()
        twins.check_weights()


@pytest.mark.ranks(2, links=LINKS)
def test_a_modules_own_hooks_see_whole_weights():
    def build():
        model = stack()
        model.a.register_forward_hook(lambda module, inputs, output: output + module.down.bias)
        return model

    Twins(build).train()


@pytest.mark.ranks(2, links=LINKS)
def test_calling_forward_directly(platform):
    Twins().train(lambda model, x, rank: energy(getattr(model, platform.modules.forward_name)(x)))
