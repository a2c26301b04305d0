// Registers the simulator with torch, and has the functions that Python calls.
#include <pthread.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "collectives.h"
#include "kernels.h"

namespace simulated_gpu {

// Such an operator looks at no values, so the CPU's kernel takes a device tensor as it is.
bool changes_only_geometry(const FunctionSchema& schema) {
  const auto& returns = schema.returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return is_view || schema.name() == "aten::set_" || starts_with_any(schema.name(), {"aten::resize_", "aten::is_set_to"});
}

void register_operators() {
  using torch::CppFunction;
  using torch::Library;
  auto& aten = *new Library(Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& c10d = *new Library(Library::IMPL, "c10d", DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const OperatorName& operator_name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(operator_name);
    if (!op || !op->hasKernelForDispatchKey(DispatchKey::CPU)) {
      continue;
    }
    string name = toString(operator_name);
    if (name.starts_with("c10d::")) {
      c10d.impl(name.c_str(), CppFunction::makeFromBoxedFunction<&call_collective>());
    } else if (!name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      continue;
    } else if (changes_only_geometry(op->schema())) {
      aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<&call_cpu_kernel>());
    } else {
      aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<&call_kernel>());
    }
  }
  // These two choose among kernels by the device, and some of their choices exist only for CUDA.
  aten.impl("convolution", CppFunction::makeFromBoxedFunction<&call_kernel>());
  aten.impl("convolution_backward", CppFunction::makeFromBoxedFunction<&call_kernel>());
  aten.impl("copy_", copy);
  aten.impl("record_stream", [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data(), stream.id()); });
}

void after_fork_in_child() {
  is_forked = true;
  state_mutex = new std::recursive_mutex;
}

extern "C" {

void install(int count, bool (*host_wait_handler)(const char*)) {
  device_count = count;
  on_host_wait = host_wait_handler;
  impl::DeviceGuardImplRegistrar(kCUDA, &devices_and_streams);
  SetAllocator(kCUDA, &device_memory);
  // torch has already made its stub of the hooks, and keeps it for good. It has no fields, so ours fit in its place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  // DDP times its passes.
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return c10d::TimerRegistry()->Create(kCPU, Device(kCPU)); });
  pthread_atfork(nullptr, nullptr, after_fork_in_child);
  register_operators();
}

void add_default_generator(GeneratorImpl* generator) {
  default_generators.emplace_back(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

// An exception cannot pass through ctypes. This returns its text, or null.
const char* resize_storage(StorageImpl* storage, int64_t size) {
  thread_local string message;
  try {
    reallocate(storage, size, storage->data(), storage->nbytes());
    return nullptr;
  } catch (const Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

int64_t get_allocated_bytes() { return allocated_bytes; }
int64_t get_peak_bytes() { return peak_bytes; }
void reset_peak_bytes() { peak_bytes = allocated_bytes; }
void set_cap_bytes(int64_t bytes) { cap_bytes = bytes; }

}  // extern "C"
}  // namespace simulated_gpu
