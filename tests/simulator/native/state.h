// What the other parts share: the settings, and the journal.
//
// The journal is text, one entry a line, which timeline.py reads:
//
//   allocate BLOCK BYTES STREAM        free BLOCK              lend BLOCK STREAM (record_stream)
//   record EVENT STREAM                wait EVENT STREAM       seen EVENT (a query said yes)
//   sync stream|event|device ID WHY PLACE                      fault TEXT      warning TEXT      communicator
//   kernel STREAM NAME FLOPS ITEMSIZE ACCESS...                collective STREAM NAME SENT CARRIED ACCESS...
//
// An access is `r` or `w`, the block, its first byte, its end, and the bytes moved, joined by commas.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include <ATen/core/Tensor.h>

namespace simulator {

using at::Tensor;
using c10::str;

struct Settings {
  c10::DeviceType type;  // PrivateUse1 or CUDA
  c10::DispatchKey key;
  int devices;
  bool hollow;                   // no memory and no numbers: shapes come from the meta kernels
  void (*on_sync)(const char*);  // Python adds the place, and writes the entry
} settings;

thread_local c10::DeviceIndex current_device = 0;  // as on CUDA, a new thread starts on device 0
thread_local long current_stream = 0;
std::atomic<long> last_id{0};

// Globals with destructors are leaked, here and below, because tensors outlive them at exit.
auto& mutex = *new std::recursive_mutex;
auto& journal = *new std::string;
using Lock = std::lock_guard<std::recursive_mutex>;

void note(const std::string& entry) {
  Lock lock(mutex);
  journal += entry + "\n";
}

std::string take_journal() {
  Lock lock(mutex);
  return std::exchange(journal, "");
}

bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == settings.type; }

}  // namespace simulator
