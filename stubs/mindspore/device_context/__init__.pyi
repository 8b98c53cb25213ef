from mindspore.device_context import ascend as ascend
from mindspore.device_context import cpu as cpu
