"""What runs on a rank around a test body."""

import importlib

import hyper_parallel as hp
from hyper_parallel import custom_ops
from tests import simulator
from tests.harness import links

DEVICE = "cpu"


def simulate(link, **options):
    """Give this rank the device of a simulated link, without joining the others. `options` are `simulator.start`'s."""
    global DEVICE
    DEVICE = links.device_of(link, None)
    if hp.get_platform().name == "torch":
        simulator.start(**links.SIMULATED[link], **options)
    else:
        importlib.import_module("tests.harness.stand_in_device").start()


def join(link, device):
    """`link` is "default", a transport's name, a simulated one, or "stand-in" for the device code on CPU tensors."""
    global DEVICE
    DEVICE = device
    platform = hp.get_platform()
    if link in links.SIMULATED:
        simulate(link)
    hp.init_process_group(None if link in ("default", "stand-in", *links.SIMULATED) else link)
    platform.comm.attach(DEVICE)
    if link == "stand-in":
        importlib.import_module("tests.harness.stand_in").attach(platform)


def run_test(module, name, kwargs, wanted):
    custom_ops.unload()  # whatever an earlier test chose
    custom_ops.enable_if_available()
    if hp.get_platform().name == "mindspore":  # an exception in an earlier test's value_and_grad leaves it recording
        importlib.import_module("hyper_parallel.platform.mindspore.private").executor.clear_res()
    on_rank = {"platform": hp.get_platform, "device": lambda: DEVICE}
    getattr(importlib.import_module(module), name)(**kwargs, **{key: on_rank[key]() for key in wanted})
    simulator.finish()
