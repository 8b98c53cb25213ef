"""Records the signatures that we call in torch_npu, which cannot be imported without Ascend's CANN.

pip download --no-deps torch_npu && python -m tests.devices.npu_wheel torch_npu-*.whl
"""

import ast
import json
import re
import sys
import zipfile
from pathlib import Path

RECORD = Path(__file__).with_name("torch_npu.json")
KERNELS = ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu")
# Under `torch.npu`, by the file that defines them.
DEVICE_CALLS = {
    "__init__": ("device_count", "get_device_properties", "is_available", "is_initialized"),
    "random": ("get_rng_state", "set_rng_state"),
    "streams": ("Event.query", "Event.synchronize", "Stream.__new__", "Stream.record_event", "Stream.wait_event"),
    "utils": ("current_device", "current_stream", "set_device", "stream", "synchronize"),
}


def read(wheel):
    with zipfile.ZipFile(wheel) as archive:

        def text(name):
            return archive.read(f"torch_npu/{name}").decode()

        schemas = text("csrc/aten/npu_native_functions_by_codegen.yaml")
        c10d = text("distributed/distributed_c10d.py")
        replaced = re.findall(
            r'"distributed\.(\w+)",\s+"distributed\.distributed_c10d\.(\w+)"',
            text("_init/patches/distributed_patches.py"),
        )
        return {
            "version": Path(wheel).name.split("-")[1],
            "kernels": [re.search(rf"func: ({name}\(.*)", schemas)[1] for name in KERNELS],
            "torch.npu": {
                name: parameters(text(f"npu/{file}.py"), name) for file, names in DEVICE_CALLS.items() for name in names
            },
            "torch.distributed": {name: parameters(c10d, theirs) for name, theirs in replaced},
            "abort": re.search(r"\.(_get_backend)\(.*\)\.(abort\w+)\(", c10d).groups(),
        }


def parameters(source, path):
    """The parameters' names, with "=" after each that has a default."""
    node = ast.parse(source)
    for name in path.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    names = [argument.arg for argument in node.args.args]
    required = len(names) - len(node.args.defaults)
    return " ".join(name + "=" * (place >= required) for place, name in enumerate(names))


if __name__ == "__main__":
    RECORD.write_text(json.dumps(read(sys.argv[1]), indent=2) + "\n")
