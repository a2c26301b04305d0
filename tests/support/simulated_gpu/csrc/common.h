// What all parts of the simulator share. They are compiled as one unit, from library.cpp.
#pragma once

#include <ATen/core/Tensor.h>

#include <iostream>
#include <mutex>

namespace simulated_gpu {

using namespace c10;
using at::Tensor;
using std::string;

int device_count = 1;
thread_local DeviceIndex current_device = 0;
thread_local int current_stream = 0;

// State that holds tensors is never destroyed, since torch frees tensors until the very end of the process.
template <class T>
T& immortal() {
  return *new T;
}

// One lock guards all state. It is never held while Python is called. A forked child gets a new one.
std::recursive_mutex* state_mutex = new std::recursive_mutex;

struct Locked : std::lock_guard<std::recursive_mutex> {
  Locked() : lock_guard(*state_mutex) {}
};

// A race is printed too, so that it shows when a caller swallows the error.
void fail_with_race(const string& what) {
  std::cerr << "Race on the simulated GPU: " << what << std::endl;
  TORCH_CHECK(false, "Race on the simulated GPU: ", what);
}

bool starts_with_any(const string& name, std::initializer_list<const char*> prefixes) {
  return std::ranges::any_of(prefixes, [&](const char* prefix) { return name.starts_with(prefix); });
}

}  // namespace simulated_gpu
