// Every op on the device: it refuses host tensors as CUDA does, runs the CPU's kernel, and writes a journal entry.
#pragma once

#include <set>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "streams.h"

namespace simulator {

auto& generator = *new std::optional<at::Generator>;

// The host has to read the size of these ops' results, or the result itself.
const std::set<std::string> SYNCING{"nonzero",  "masked_select", "bincount",           "equal",
                                    "_unique2", "unique_dim",    "unique_consecutive", "repeat_interleave"};

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  const bool to_host = !on_device(to), crosses = to_host || !on_device(from);
  const char* name = to_host ? "d2h" : crosses ? "h2d" : from.device() == to.device() ? "copy" : "peer_copy";
  note(str("kernel ", current_stream, " ", name, " 0 0", access('r', from), access('w', to)));

  at::AutoDispatchBelowADInplaceOrView below;
  const Tensor& on_host = to_host ? to : from;
  if (crosses) end_earlier_transfers(on_host);
  if (!settings.hollow) {
    host_alias(to).copy_(host_alias(from));
  } else if (to_host) {
    to.zero_();
  }
  if (!crosses) return to;
  // As in CUDA's copy_kernel_cuda, a blocking copy in either direction ends in a wait for the stream.
  if (!non_blocking || (to_host && !pinned_owner(to.data_ptr()))) {
    sync_stream(current_stream, name);
  } else if (!settings.hollow) {
    begin_transfer(on_host, to_host);
  }
  return to;
}

c10::Scalar item(const Tensor& tensor) {
  note(str("kernel ", current_stream, " d2h 0 0", access('r', tensor)));
  sync_stream(current_stream, "item");
  return settings.hollow ? c10::Scalar(1) : host_alias(tensor).item();
}

void record_stream(Tensor& tensor, c10::Stream stream) { note(str("lend ", block_of(tensor).id, " ", stream.id())); }

// For ops that only describe memory anew.
void view_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function&& function) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// The journal's `FLOPS ITEMSIZE`. Any op not named here is bound by memory.
std::string arithmetic(const std::string& name, const c10::IValue* arguments) {
  const std::string attention = "_scaled_dot_product_flash_attention_for_cpu";
  auto tensor = [&](int index) { return arguments[index].toTensor(); };
  double flops = 0;
  if (name == "mm" || name == "bmm") {
    flops = 2.0 * tensor(0).numel() * tensor(1).size(-1);
  } else if (name == "addmm" || name == "baddbmm") {
    flops = 2.0 * tensor(1).numel() * tensor(2).size(-1);
  } else if (name == attention) {
    flops = (arguments[4].toBool() ? 2.0 : 4.0) * tensor(0).numel() * tensor(1).size(2);  // causal is half
  } else if (name == attention + "_backward") {
    flops = (arguments[7].toBool() ? 5.0 : 10.0) * tensor(1).numel() * tensor(2).size(2);
  }
  return flops ? str(flops, " ", tensor(1).itemsize()) : "0 0";
}

// One call of an op, on its way to the CPU's kernel and back.
struct Launch {
  struct Operand {
    Tensor tensor, alias;
    bool written;
  };
  std::string name, accesses;
  bool syncs;
  std::optional<c10::Device> device;
  std::vector<Operand> operands;

  c10::IValue to_host(const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice()) {
      device = value.toDevice();
      return c10::Device(settings.hollow ? c10::kMeta : c10::kCPU);
    }
    if (argument.name() == "generator" && value.isNone() && !settings.hollow) return *generator;
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool indexes = argument.name() == "indices" && value.isList();
    return map_tensors(value, [&](const Tensor& tensor) {
      syncs |= indexes && (!on_device(tensor) || tensor.scalar_type() == at::kBool);
      if (!on_device(tensor)) {
        TORCH_CHECK(indexes || (!tensor.dim() && !written), "Expected all tensors to be on the same device, but ", name,
                    " got its '", argument.name(), "' on ", tensor.device());
        return tensor;
      }
      TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but ", name,
                  " got ", *device, " and ", tensor.device());
      device = tensor.device();
      if (!argument.is_out()) accesses += access('r', tensor);
      return operand_for(tensor, written).alias;
    });
  }

  Operand& operand_for(const Tensor& tensor, bool written) {
    for (auto& operand : operands) {
      if (!operand.tensor.is_same(tensor)) continue;
      operand.written |= written;
      return operand;
    }
    return operands.emplace_back(Operand{tensor, host_alias(tensor), written});
  }

  void note_writes() {
    for (auto& [tensor, alias, written] : operands) {
      if (!written) continue;
      if (alias.sizes() != tensor.sizes()) {  // the kernel has resized an `out`
        tensor.resize_(alias.sizes());
        if (!settings.hollow) host_alias(tensor).copy_(alias.clone());
      }
      if (name.starts_with("_foreach_")) tensor.unsafeGetTensorImpl()->bump_version();  // CUDA's do so themselves
      accesses += access('w', tensor);
    }
  }

  Tensor to_device(const Tensor& result) {
    for (auto& operand : operands) {
      if (operand.written && operand.alias.is_same(result)) return operand.tensor;
    }
    auto tensor = device_result(result, device);
    accesses += access('w', tensor);
    return tensor;
  }
};

void cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const size_t first = stack->size() - schema.arguments().size();
  Launch launch{name, "", SYNCING.count(name) > 0};
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = launch.to_host(schema.arguments()[i - first], (*stack)[i]);
  }
  const auto cost = arithmetic(name, stack->data() + first);

  at::AutoDispatchBelowADInplaceOrView below;
  if (settings.hollow && schema.returns().empty()) {
    stack->resize(first);
  } else {
    op.callBoxed(stack);
  }
  launch.note_writes();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) { return launch.to_device(result); });
  }
  if (!launch.accesses.empty()) note(str("kernel ", current_stream, " ", name, " ", cost, launch.accesses));
  if (launch.syncs) sync_stream(current_stream, name);
}

}  // namespace simulator
