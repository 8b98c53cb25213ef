// Streams and events, and what the host may assume of them.
//
// Kernels run at once, so nothing here orders them: timeline.py finds their races afterwards. But the host is shown
// a device that is as late as it can be. Until the host has waited, a query says no, the target of a non-blocking
// copy to the host holds NaN, and changing the source of one to the device is a fault.
#pragma once

#include <list>

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace simulator {

// A loop that polls has to end, so a query says yes after this many noes.
constexpr int PATIENCE = 3;

// A vector clock: for each stream, the latest of its marks that is known to have passed.
struct Clock : std::map<long, long> {
  void merge(const Clock& other) {
    for (auto [stream, tick] : other) (*this)[stream] = std::max((*this)[stream], tick);
  }
};
struct Mark {
  long stream, tick;
  bool passed_on(Clock& clock) const { return tick <= clock[stream]; }
};
struct Event {
  long id;
  Mark mark;
  Clock clock;
  int noes;
};
struct Transfer {  // a non-blocking copy from or to page-locked memory
  Mark mark;
  bool to_host;
  Bytes owner;
  char* address;
  std::string bytes;  // what will arrive, or what was read
};

auto& stream_clocks = *new std::map<long, Clock>;
auto& host_clock = *new Clock;
auto& transfers = *new std::list<Transfer>;
std::atomic<long> last_stream{0};

Mark new_mark(long stream) { return {stream, ++stream_clocks[stream][stream]}; }

template <class Condition>
void end_transfers(Condition has_ended) {
  transfers.remove_if([&](const Transfer& each) {
    if (!has_ended(each)) return false;
    if (each.to_host) {
      memcpy(each.address, each.bytes.data(), each.bytes.size());
    } else if (memcmp(each.address, each.bytes.data(), each.bytes.size())) {
      note("fault page-locked memory changed while h2d may still read it");
    }
    return true;
  });
}

// Before a copy uses host memory: end the transfers on it that the current stream has waited for.
void end_earlier_transfers(const Tensor& on_host) {
  Lock lock(mutex);
  const char* first = static_cast<const char*>(on_host.const_data_ptr());
  const char* end = first + at::detail::computeStorageNbytes(on_host.sizes(), on_host.strides(), on_host.itemsize());
  end_transfers([&](const Transfer& each) {
    const bool overlaps = each.address < end && first < each.address + each.bytes.size();
    return overlaps && each.mark.passed_on(stream_clocks[current_stream]);
  });
}

// After a non-blocking copy has been made.
void begin_transfer(const Tensor& on_host, bool to_host) {
  Lock lock(mutex);
  auto* address = static_cast<char*>(on_host.data_ptr());
  auto owner = pinned_owner(address);
  if (!owner || !on_host.is_non_overlapping_and_dense()) return;
  transfers.push_back({new_mark(current_stream), to_host, owner, address, std::string(address, on_host.nbytes())});
  if (to_host) memset(address, 0xFF, on_host.nbytes());
}

void host_learns(const Clock& clock) {
  Lock lock(mutex);
  host_clock.merge(clock);
  end_transfers([](const Transfer& each) { return each.mark.passed_on(host_clock); });
}

void sync_stream(long stream, const std::string& why) {
  settings.on_sync(str("stream ", stream, " ", why).c_str());
  Lock lock(mutex);
  host_learns(stream_clocks[stream]);
}

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return settings.type; }
  c10::DeviceIndex deviceCount() const noexcept override { return settings.devices; }
  c10::Device getDevice() const override { return {settings.type, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < settings.devices, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream stream(c10::Device device, long id) const {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  c10::Stream getStream(c10::Device device) const override { return stream(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++last_stream); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream, next.id()));
  }

  void record(void** handle, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*handle) *handle = new Event;
    auto& event = *static_cast<Event*>(*handle);
    event = {++last_id, new_mark(on.id()), stream_clocks[on.id()], 0};
    note(str("record ", event.id, " ", on.id()));
  }
  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }
  void block(void* handle, const c10::Stream& waiting) const override {
    if (!handle) return;
    Lock lock(mutex);
    stream_clocks[waiting.id()].merge(static_cast<Event*>(handle)->clock);
    note(str("wait ", static_cast<Event*>(handle)->id, " ", waiting.id()));
  }

  bool queryEvent(void* handle) const override {
    if (!handle) return true;
    Lock lock(mutex);
    auto& event = *static_cast<Event*>(handle);
    if (!event.mark.passed_on(host_clock) && event.noes++ < PATIENCE) return false;
    note(str("seen ", event.id));
    host_learns(event.clock);
    return true;
  }
  bool queryStream(const c10::Stream& asked) const override {
    synchronizeStream(asked);  // only a loop that waits for the stream asks this
    return true;
  }

  void synchronizeStream(const c10::Stream& awaited) const override { sync_stream(awaited.id(), "stream"); }
  void synchronizeEvent(void* handle) const override {
    if (!handle) return;
    settings.on_sync(str("event ", static_cast<Event*>(handle)->id, " event").c_str());
    host_learns(static_cast<Event*>(handle)->clock);
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    settings.on_sync("device 0 device");
    Lock lock(mutex);
    for (const auto& [_, clock] : stream_clocks) host_learns(clock);
  }
};

}  // namespace simulator
