// What torch asks of a device backend: devices, streams, events, generators and allocators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "memory.h"

namespace simulated_gpu {

Device with_index(Device device) { return Device(kCUDA, device.has_index() ? device.index() : current_device); }

Stream stream_on(Device device, int id) { return Stream(Stream::UNSAFE, with_index(device), id); }

// An event is the clock of its stream at the time of recording.
struct DevicesAndStreams : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = with_index(device).index(); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, DEFAULT_STREAM); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return stream_on(device, POOL_STREAM); }

  // As in CUDA's pool, the streams are handed out in turn.
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> made = 0;
    return stream_on(device, FIRST_NEW_STREAM + made++ % (STREAM_COUNT - FIRST_NEW_STREAM));
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  bool queryStream(const Stream& stream) const override {
    host_catches_up(stream_clocks[stream.id()]);
    return true;
  }

  void synchronizeStream(const Stream& stream) const override { host_waits_for(stream.id(), "Stream.synchronize"); }

  void synchronizeDevice(DeviceIndex) const override {
    report_host_wait("torch.cuda.synchronize");
    for (const Clock& clock : stream_clocks) {
      host_catches_up(clock);
    }
  }

  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    record_stream(data.get(), stream.id());
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    Locked locked;
    delete static_cast<Clock*>(*event);
    *event = new Clock(stream_clocks[stream.id()]);
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }

  void block(void* event, const Stream& stream) const override {
    if (event != nullptr) {
      make_stream_wait(stream.id(), *static_cast<Clock*>(event));
    }
  }

  bool queryEvent(void* event) const override {
    if (event != nullptr) {
      host_catches_up(*static_cast<Clock*>(event));
    }
    return true;
  }

  // Waiting for an event counts as a wait only if it leaves the device idle: nothing has been queued behind the event.
  void synchronizeEvent(void* event) const override {
    Moment latest = latest_work(DEFAULT_STREAM);
    if (event != nullptr && latest.is_known_to(*static_cast<Clock*>(event)) && !latest.is_known_to(host_clock)) {
      report_host_wait("Event.synchronize");
    }
    queryEvent(event);
  }
} devices_and_streams;

// It discards one draw after seeding, so that a seed gives other numbers than on the CPU.
struct DeviceGenerator : at::CPUGeneratorImpl {
  explicit DeviceGenerator(Device device) {
    device_ = with_index(device);
    key_set_ = DispatchKeySet(DispatchKey::CUDA);
    set_current_seed(current_seed());
  }

  void set_current_seed(uint64_t seed) override {
    CPUGeneratorImpl::set_current_seed(seed);
    random();
  }
};

auto& default_generators = immortal<std::vector<at::Generator>>();

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return simulated_gpu::current_device; }
  DeviceIndex getCurrentDevice() const override { return simulated_gpu::current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(with_index(Device(kCUDA, index)).index());
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(Device(kCUDA, index));
  }
};

}  // namespace simulated_gpu
