// NCCL. A collective runs at once, over gloo, and counts as work on a stream of its own.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend.h"
#include "twins.h"

namespace simulated_gpu {

// As with NCCL, the results are safe to use only after `wait`, which makes the current stream wait, and not the host.
struct FinishedWork : c10d::Work {
  Clock clock;
  std::vector<Tensor> tensors;
  std::vector<Tensor> results;

  bool isCompleted() override {
    host_catches_up(clock);
    return true;
  }

  bool wait(std::chrono::milliseconds) override {
    synchronize();
    return true;
  }

  void synchronize() override { make_stream_wait(current_stream, clock); }
  std::vector<Tensor> result() override { return results; }

  intrusive_ptr<ivalue::Future> getFuture() override {
    Device device = tensors.at(0).device();
    auto future = make_intrusive<ivalue::Future>(ListType::create(TensorType::get()), std::vector{device});
    StreamGuard on_nccl_stream(stream_on(device, NCCL_STREAM));
    future->markCompleted(results);
    return future;
  }
};

void check_nccl_takes(const Tensor& tensor, const string& name) {
  TORCH_CHECK(tensor.is_cuda() && tensor.is_non_overlapping_and_dense(), name, ": Tensors must be CUDA and dense");
  TORCH_CHECK(tensor.scalar_type() != kShort, name, ": NCCL has no int16");
  TORCH_CHECK(tensor.device().index() == current_device, name, ": a tensor is on ", tensor.device(),
              ", which is not this process's GPU");
}

void call_collective(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (!keys.has(DispatchKey::CUDA)) {
    return op.redispatchBoxed(keys, stack);
  }
  const auto& arguments = op.schema().arguments();
  const string& name = op.schema().name();
  size_t first = stack->size() - arguments.size();
  Twins twins;
  auto work = make_intrusive<FinishedWork>();
  bool is_async = true;

  make_stream_wait(NCCL_STREAM, stream_clocks[current_stream]);
  for (size_t index = 0; index < arguments.size(); index++) {
    IValue& value = (*stack)[first + index];
    if (arguments[index].name() == "async_op") {
      is_async = value.toBool();
    }
    bool is_output = index == 0 && name != "c10d::send";
    value = map_tensors(value, [&](const Tensor& tensor) {
      check_nccl_takes(tensor, name);
      note_access(tensor, is_output, name, NCCL_STREAM);
      record_stream(tensor.storage().data(), NCCL_STREAM);
      work->tensors.push_back(tensor);
      if (is_output) {
        work->results.push_back(tensor);
      }
      return twins.on_cpu(tensor);
    });
  }
  work->clock = stream_clocks[NCCL_STREAM];

  op.redispatchBoxed(keys, stack);
  for (size_t index = first; index < stack->size(); index++) {
    IValue& value = (*stack)[index];
    if (value.isCustomClass()) {
      value.toCustomClass<c10d::Work>()->wait();
      value = intrusive_ptr<c10d::Work>(work);
    } else {
      Device device(kCUDA, current_device);
      value = map_tensors(value, [&](const Tensor& result) { return twins.on_device(result, device); });
    }
  }
  if (!is_async) {
    work->synchronize();
  }
  if (name == "c10d::barrier") {
    host_waits_for(NCCL_STREAM, "barrier");
  }
}

}  // namespace simulated_gpu
