"""Small native models whose every value is known, cut among ranks in several ways."""

import json
import zlib

import numpy as np

import hyper_parallel as hp
from hyper_parallel.checkpoint.manifest import checksum
from hyper_parallel.dtensor.layout import Layout, layout_of, set_layout
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.transport.arrays import DTYPES

# Uneven sizes, a weight with fewer rows than ranks, a scalar, grouped experts and bfloat16.
SHAPES = {
    "embed.weight": ((11, 6), "float32"),
    "block.weight": ((7, 5), "float32"),
    "block.bias": ((1,), "float32"),
    "block.scale": ((), "float32"),
    "experts.weight": ((4, 3, 5), "float32"),
    "narrow.weight": ((5, 4), "bfloat16"),
}
FLOAT32 = {name: spec for name, spec in SHAPES.items() if spec[1] == "float32"}


def whole(name, seed, shapes=SHAPES):
    shape, dtype = shapes[name]
    return np.asarray(np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(size=shape)).astype(DTYPES[dtype])


def layout_for(style, shape):
    size = hp.get_world_size()
    if style == "plain":
        return None
    if style == "rows":
        return Layout(shape).split(hp.init_device_mesh("cpu", (size,)), 0)
    if style == "columns":
        return Layout(shape).split(hp.init_device_mesh("cpu", (size,)), len(shape) - 1) if len(shape) > 1 else None
    mesh = hp.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
    if style == "hybrid":
        return Layout(shape).replicated(mesh["outer"]).split(mesh["inner"], 0)
    assert style == "grid"
    first = Layout(shape).split(mesh["inner"], 1) if len(shape) > 1 else Layout(shape).replicated(mesh["inner"])
    return first.split(mesh["outer"], 0)


def stored(values, layout):
    """This rank's part, padded as fully_shard pads it."""
    if layout is None:
        return hp.get_platform().memory.from_numpy(values, "cpu")
    part, last = values.reshape(values.shape or (1,))[layout.box], layout.splits[-1]
    rows = max(map(len, last.ranges)) if last.dim == 0 else len(part)
    padded = np.zeros((max(rows, 1), *part.shape[1:]), values.dtype)
    padded[: len(part)] = part
    return hp.get_platform().memory.from_numpy(padded, "cpu")


def module_at(root, path):
    for step in path:
        if not hasattr(root, step):
            setattr(root, step, hp.get_platform().modules.base())
        root = getattr(root, step)
    return root


def build(style, seed, shapes=SHAPES, only=None):
    platform = hp.get_platform()
    model = platform.modules.base()
    for name in only or shapes:
        layout, (*path, key) = layout_for(style, shapes[name][0]), name.split(".")
        parameter = platform.modules.new_parameter(stored(whole(name, seed, shapes), layout))
        if platform.name == "mindspore":
            parameter.name = name
        setattr(module_at(model, path), key, parameter)
        if layout is not None:
            set_layout(parameter, layout)
    return model


def parameters(model):
    return dict(named_parameters(hp.get_platform().modules, model))


def local_values(model):
    return {name: hp.get_platform().memory.to_numpy(p) for name, p in parameters(model).items()}


def assert_holds(model, seed, shapes=SHAPES):
    """Bit for bit, and with the padding still zero."""
    memory = hp.get_platform().memory
    for name, parameter in parameters(model).items():
        expected = stored(whole(name, seed, shapes), layout_of(parameter))
        assert memory.to_numpy(parameter).tobytes() == memory.to_numpy(expected).tobytes(), name


def make_optimizer(name, model, **options):
    """`name` is "ours", or a class in torch.optim, or in mindspore such as "nn.Adam"."""
    trained = [p for p in parameters(model).values() if p.requires_grad]
    if name == "ours":
        return hp.AdamW(trained, **{"lr": 0.1, **options})
    if hp.get_platform().name == "torch":
        import torch

        return getattr(torch.optim, name)(trained, **{"lr": 0.1, **options})
    import mindspore.experimental.optim

    if name.startswith("nn."):
        return getattr(mindspore.nn, name[3:])(trained, **{"learning_rate": 0.1, **options})
    return getattr(mindspore.experimental.optim, name)(trained, **{"lr": 0.1, **options})


def train(model, optimizer, steps, shapes=SHAPES, scheduler=None):
    """Steps on gradients that depend on the step alone, and so are the same in every layout."""
    platform, names = hp.get_platform(), {id(p): name for name, p in parameters(model).items()}
    trained = [p for g in optimizer.param_groups for p in g["params"]] if hasattr(optimizer, "param_groups") else None
    trained = trained or list(optimizer.parameters)
    for step in steps:
        grads = [stored(whole(names[id(p)], 100 + step, shapes), layout_of(p)) for p in trained]
        if type(optimizer).__module__.startswith("hyper_parallel"):
            optimizer.step(grads)
        elif platform.name == "torch":
            for parameter, grad in zip(trained, grads):
                parameter.grad = grad if parameter.requires_grad else None
            optimizer.step()
        else:
            optimizer(tuple(grads))
        if scheduler:
            scheduler.step()


def on_first(work):
    hp.barrier()
    if hp.get_rank() == 0:
        work()
    hp.barrier()


def shards(folder):
    return sorted(folder.glob("shard-*"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def edit_manifest(folder, change):
    content = json.loads((folder / "manifest.json").read_text())
    change(content)
    (folder / "manifest.json").write_text(json.dumps({**content, "crc32": checksum(content)}))
