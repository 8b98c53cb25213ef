// Device memory, which is the host's filled with NaN, and page-locked host memory.
#pragma once

#include <map>

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "state.h"

namespace simulator {

using Bytes = std::shared_ptr<char>;

Bytes aligned_bytes(size_t count) { return Bytes(static_cast<char*>(aligned_alloc(64, count / 64 * 64 + 64)), free); }

struct Block {
  long id;
  Bytes bytes;
  size_t count;
};
size_t allocated = 0, most_allocated = 0;

// As torch.cuda.max_memory_allocated. With `reset`, it starts again from what is held now.
int64_t peak_memory(bool reset) {
  Lock lock(mutex);
  return most_allocated = reset ? allocated : most_allocated;
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t count) override {
    auto* block = new Block{++last_id, count ? aligned_bytes(settings.hollow ? 0 : count) : nullptr, count};
    if (count && !settings.hollow) memset(block->bytes.get(), 0xFF, count);  // NaN in every float type
    Lock lock(mutex);
    most_allocated = std::max(most_allocated, allocated += count);
    note(str("allocate ", block->id, " ", count, " ", current_stream));
    return {block->bytes.get(), block, release, {settings.type, current_device}};
  }
  static void release(void* block) {
    Lock lock(mutex);
    allocated -= static_cast<Block*>(block)->count;
    note(str("free ", static_cast<Block*>(block)->id));
    delete static_cast<Block*>(block);
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    if (!settings.hollow) memcpy(to, from, count);
  }
} device_allocator;

struct PinnedRange {
  Bytes bytes;
  size_t count;
};
auto& pinned_ranges = *new std::map<const char*, PinnedRange>;

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t count) override {
    Lock lock(mutex);
    auto bytes = aligned_bytes(count);
    pinned_ranges[bytes.get()] = {bytes, count};
    return {bytes.get(), bytes.get(), release, c10::kCPU};
  }
  static void release(void* start) {
    Lock lock(mutex);
    pinned_ranges.erase(static_cast<char*>(start));
  }
  void copy_data(void* to, const void* from, size_t count) const override { memcpy(to, from, count); }
} pinned_allocator;

// The page-locked allocation that holds an address, or null.
Bytes pinned_owner(const void* pointer) {
  Lock lock(mutex);
  auto* address = static_cast<const char*>(pointer);
  auto after = pinned_ranges.upper_bound(address);
  if (after == pinned_ranges.begin()) return nullptr;
  const auto& [start, range] = *--after;
  return address <= start + range.count ? range.bytes : nullptr;
}

const Block& block_of(const Tensor& tensor) {
  static const Block none{};
  auto* block = static_cast<Block*>(tensor.storage().data_ptr().get_context());
  return block ? *block : none;
}

// The journal's word for reading ('r') or writing ('w') a tensor, after a space. Nothing for a host tensor.
std::string access(char mode, const Tensor& tensor) {
  if (!on_device(tensor) || !tensor.numel()) return "";
  const long itemsize = tensor.itemsize(), offset = tensor.storage_offset(), first = offset * itemsize;
  const long end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), itemsize, offset);
  TORCH_CHECK(end <= long(tensor.storage().nbytes()), "illegal memory access: the tensor's storage was freed");
  const long moved = std::min<long>(tensor.nbytes(), end - first);
  return str(" ", mode, ",", block_of(tensor).id, ",", first, ",", end, ",", moved);
}

// The same memory as a CPU tensor, or when hollow the same shape as a meta tensor. It keeps the bytes valid but does
// not delay the block's entry `free`.
Tensor host_alias(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  const auto type = settings.hollow ? c10::kMeta : c10::kCPU;
  auto* owner = new Bytes(settings.hollow ? nullptr : block_of(tensor).bytes);
  c10::DataPtr data(owner->get(), owner, [](void* held) { delete static_cast<Bytes*>(held); }, type);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetAllocator(type), true);
  const auto key = settings.hollow ? c10::DispatchKey::Meta : c10::DispatchKey::CPU;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(settings.key);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(settings.key);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

// A kernel's result, which was computed on the host, as a device tensor. It writes no copy into the journal.
Tensor device_result(const Tensor& result, std::optional<c10::Device> device) {
  auto tensor = simulator::empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
  if (!settings.hollow) host_alias(tensor).copy_(result);
  return tensor;
}

void resize_storage(const c10::Storage& storage, size_t count) {
  c10::DeviceGuard guard(storage.device());
  auto fresh = device_allocator.allocate(count);
  if (auto kept = std::min(count, storage.nbytes())) device_allocator.copy_data(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(count);
}

}  // namespace simulator
