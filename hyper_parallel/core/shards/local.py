"""The operations that stay on a rank's own part, by their names in either framework. Any other acts on the whole.

So one that is missing here is slow, and never wrong. A name covers its in-place, reflected and `_foreach` forms.
"""

from __future__ import annotations

import functools
import re
from enum import Enum, auto


class Kind(Enum):
    ABOUT = auto()  # looks at no value
    SHAPE = auto()
    ELEMENTWISE = auto()
    OVERWRITE = auto()  # elementwise, and nothing is left of the old values
    PAIRED = auto()  # elementwise only beside a plain tensor of the shard's shape, such as a mask
    COPY = auto()  # the result is a shard too
    RESHAPE = auto()
    JOIN = auto()
    SELECT = auto()  # may take a joined tensor apart again
    DRAW_LIKE = auto()
    WHOLE = auto()


_NAMES = {
    Kind.ABOUT: """
        dtype device data_ptr const_data_ptr storage untyped_storage storage_offset storage_type element_size itemsize
        get_device new requires_grad retain_grad record_stream share_memory hash dir sizeof result_type has_names
        dim_order hooks remove_hook flush_from_cache data_sync wait_pipeline init_data offload_file_path depend backward
        flatten_dense_tensors unflatten_dense_tensors
    """,
    Kind.SHAPE: "shape size dim ndim ndimension numel nelement len stride strides nbytes",
    Kind.ELEMENTWISE: """
        add sub subtract mul multiply div divide true_divide truediv real_div floor_divide floor_div floordiv mod fmod
        floor_mod remainder pow power float_power neg negative pos positive abs absolute reciprocal inv square sqrt
        rsqrt exp exp2 expm1 log log2 log10 log1p logit logaddexp logaddexp2 xlogy xdivy erf erfc erfinv lgamma digamma
        sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh arcsin arccos arctan arctan2 arcsinh arccosh
        arctanh sinc hypot deg2rad rad2deg sigmoid relu gelu silu softplus sign sgn signbit copysign heaviside angle
        conj conj_physical ceil floor round trunc fix frac clamp clip clamp_min clamp_max clip_by_value nan_to_num
        maximum minimum fmax fmin lerp addcmul addcdiv add_n addn where select_v2 masked_fill fill zero ldexp nextafter
        eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose isfinite isinf isnan isposinf isneginf
        isreal is_finite is_inf is_nan is_close and or xor invert logical_and logical_or logical_xor logical_not
        bitwise_and bitwise_or bitwise_xor bitwise_not zeros_like ones_like empty_like full_like assign_add assign_sub
        clip_by_norm clip_by_global_norm mse_loss l1_loss adam adam_w adam_weight_decay sgd
    """,
    Kind.OVERWRITE: "copy assign assign_value set_data set",
    Kind.PAIRED: "equal allclose max min setitem masked_select masked_scatter index_put select",
    Kind.COPY: """
        data detach stop_gradient value load clone deepcopy contiguous to cpu cuda npu pin_memory move_to type type_as
        asnumpy astype cast to_dtype float double half bfloat16 int long short bool byte char
    """,
    Kind.RESHAPE: "view reshape view_as reshape_as flatten ravel",
    Kind.JOIN: "cat concat concatenate",
    Kind.SELECT: "getitem narrow split split_with_sizes",
    Kind.DRAW_LIKE: "rand_like randn_like randint_like",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Each of these is something else without its underscores.
_EXACT = dict.fromkeys(("__bool__", "__int__", "__float__", "is_nonzero", "is_set_to"), Kind.WHOLE)
_EXACT.update(copy=Kind.COPY, __copy__=Kind.COPY, data_=Kind.OVERWRITE)
_OF_NO_VALUE = ("is_", "new_", "register_", "set_")
_OPTIMIZER_KERNELS = ("apply_", "fused_")


@functools.cache
def kind_of(name: str) -> Kind:
    if name in _EXACT:
        return _EXACT[name]
    stem = name.removeprefix("_foreach_").strip("_")
    if kind := _KINDS.get(stem) or (name.startswith(("__r", "__i")) and _KINDS.get(stem[1:])) or None:
        return kind
    if stem == "rsub" or stem.startswith(_OPTIMIZER_KERNELS):
        return Kind.ELEMENTWISE
    is_private = name.startswith("_") and not name.startswith(("__", "_foreach_"))  # the framework's own machinery
    return Kind.ABOUT if is_private or name.startswith(_OF_NO_VALUE) else Kind.WHOLE


@functools.cache
def may_write(name: str) -> bool:
    """MindSpore's version counters miss most writes, so they are known by name too."""
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _KINDS)
    return name.endswith("_") or bool(re.search("assign|set_data|inplace|itemset|index_add|^scatter_|^apply_", name))
