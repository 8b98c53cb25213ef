// Registers the device with torch, as PrivateUse1 or, in a build of torch that has no CUDA, as CUDA itself.
// Python reaches the rest through the ops `torch.ops.simulator`.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include "kernels.h"

namespace simulator {

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return settings.devices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* pointer) const override { return pinned_owner(pointer) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};
struct NpuHooks : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t count) const override {
    resize_storage(storage, count);
  }
};
struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

torch::Library* aten;

void register_kernels() {
  using torch::CppFunction;
  auto* others = new torch::Library(torch::Library::IMPL, "_", settings.key, __FILE__, __LINE__);
  others->fallback(CppFunction::makeFromBoxedFunction<&cpu_kernel>());
  aten = new torch::Library(torch::Library::IMPL, "aten", settings.key, __FILE__, __LINE__);
  aten->impl("empty.memory_format", simulator::empty);
  aten->impl("empty_strided", simulator::empty_strided);
  aten->impl("_local_scalar_dense", item);
  aten->impl("record_stream", record_stream);
  aten->impl("_copy_from", copy_from);
  if (settings.type == c10::kCUDA) {  // torch's own copy_ calls _copy_from only for devices that it does not know
    aten->impl("copy_", [](Tensor& to, const Tensor& from, bool non_blocking) -> Tensor& {
      TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
      if (!to.is_same(from)) copy_from(from, to, non_blocking);
      return to;
    });
  }
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                    "is_set_to", "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    aten->impl(name, CppFunction::makeFromBoxedFunction<&view_op>());
  }
}

TORCH_LIBRARY(simulator, m) {
  m.def("note", [](std::string entry) { note(entry); });
  m.def("take_journal", take_journal);
  m.def("access", [](std::string mode, const Tensor& tensor) { return simulator::access(mode[0], tensor); });
  m.def("host_alias", host_alias);
  m.def("device_result", [](const Tensor& result, c10::Device device) { return device_result(result, device); });
  m.def("resize_storage", [](const Tensor& tensor, int64_t count) { resize_storage(tensor.storage(), count); });
  m.def("peak_memory", peak_memory);
  m.def("use_generator", [](at::Generator given) { generator = given; });
  m.def("use_cpu_kernel", [](std::string name) {
    aten->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&cpu_kernel>());
  });
}

}  // namespace simulator

extern "C" void start(int as_cuda, int devices, int hollow, void (*on_sync)(const char*)) {
  using namespace simulator;
  settings = {as_cuda ? c10::kCUDA : c10::kPrivateUse1,
              as_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::PrivateUse1, devices, hollow != 0, on_sync};
  c10::SetAllocator(settings.type, &device_allocator);
  c10::impl::DeviceGuardImplRegistrar guard(settings.type, new DeviceGuard);
  if (as_cuda) {
    // `import torch` has already made the stub that says "no CUDA", and keeps it for good. Ours takes its place.
    static_assert(sizeof(CudaHooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
  } else {
    at::RegisterPrivateUse1HooksInterface(new NpuHooks);
  }
  register_kernels();
}
