// Every CUDA kernel is the CPU's, called on twins, after the checks that CUDA's would make.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "backend.h"
#include "twins.h"

namespace simulated_gpu {

// Most of the list in the docs of torch.use_deterministic_algorithms.
bool lacks_deterministic_kernel(const string& name, ArrayRef<IValue> values) {
  if (name.starts_with("nll_loss2d_forward")) {
    return values[3].toInt() != at::Reduction::None;
  }
  if (name == "bincount") {
    return !values[1].isNone();
  }
  return starts_with_any(name, {"avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward",
                                "adaptive_max_pool2d_backward", "fractional_max_pool2d_backward",
                                "fractional_max_pool3d_backward", "max_unpool", "upsample_linear1d_backward",
                                "upsample_bilinear2d_backward", "upsample_bicubic2d_backward",
                                "upsample_trilinear3d_backward", "reflection_pad1d_backward",
                                "reflection_pad3d_backward", "_ctc_loss_backward", "grid_sampler_2d_backward",
                                "grid_sampler_3d_backward"});
}

// The host needs these kernels' results, or their sizes, before it can go on.
bool makes_host_wait(const string& name, ArrayRef<IValue> values) {
  if (name == "repeat_interleave") {
    return values.back().isNone();  // output_size
  }
  return name == "nonzero" ||
         starts_with_any(name, {"_local_scalar_dense", "masked_select", "equal", "_unique", "unique_", "bincount"});
}

// Within it, the CPU's default generator has the state of a device's, so that a CPU kernel draws from the latter.
class DrawingFrom {
 public:
  explicit DrawingFrom(at::Generator generator) : generator_(std::move(generator)) {
    TORCH_CHECK(generator_.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    swap_states();
  }

  ~DrawingFrom() { swap_states(); }

 private:
  void swap_states() {
    auto* host = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    auto* device = generator_.get<at::CPUGeneratorImpl>();
    auto host_state = host->get_state();
    host->set_state(*device->get_state());
    device->set_state(*host_state);
  }

  at::Generator generator_;
};

void call_cpu_kernel(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// CUDA's softmax can read fp16 and write fp32. The CPU's is given fp32, and autograd casts its gradient back.
void widen_softmax(const string& name, IValue* values) {
  if ((name == "_softmax" || name == "_log_softmax") && values[2].toBool()) {
    values[0] = values[0].toTensor().to(kFloat);
    values[2] = false;
  } else if (name.ends_with("softmax_backward_data")) {
    values[3] = values[0].toTensor().scalar_type();
  }
}

// A fused optimizer rounds all elements alike on a GPU. On a CPU the last few of a tensor take another path than those
// that fill a vector. Within this, the optimizer has copies that are padded to whole vectors.
class PaddedToVectors {
 public:
  PaddedToVectors(const FunctionSchema& schema, IValue* values) {
    for (size_t index = 0; index < schema.arguments().size(); index++) {
      if (values[index].isList() && schema.arguments()[index].name() != "state_steps") {
        values[index] = map_tensors(values[index], [&](const Tensor& tensor) { return padded(tensor); });
      }
    }
  }

  ~PaddedToVectors() {
    for (auto& [tensor, copy] : copies_) {
      tensor.copy_(copy);
    }
  }

 private:
  Tensor padded(const Tensor& tensor) {
    Tensor vectors = tensor.new_zeros({(tensor.numel() + 63) / 64 * 64});
    copies_.emplace_back(tensor, vectors.narrow(0, 0, tensor.numel()).view(tensor.sizes()).copy_(tensor));
    return vectors;
  }

  std::vector<std::pair<Tensor, Tensor>> copies_;
};

class KernelCall {
 public:
  KernelCall(const OperatorHandle& op, Stack* stack)
      : op_(op),
        stack_(*stack),
        name_(op.schema().name().substr(strlen("aten::"))),
        first_(stack->size() - op.schema().arguments().size()) {}

  void run() {
    ArrayRef<IValue> values = ArrayRef<IValue>(stack_).slice(first_);
    if (lacks_deterministic_kernel(name_, values)) {
      at::globalContext().alertNotDeterministic(name_ + "_cuda");
    }
    host_waits_ = makes_host_wait(name_, values);
    for (size_t index = 0; index < values.size(); index++) {
      stack_[first_ + index] = for_cpu(op_.schema().arguments()[index], values[index]);
    }
    Device device = device_.value_or(Device(kCUDA, current_device));

    {
      std::optional<DrawingFrom> drawing;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) {
        drawing.emplace(generator_.value_or(default_generators.at(device.index())));
      }
      std::optional<PaddedToVectors> padded;
      if (starts_with_any(name_, {"_fused_ada", "_fused_sgd"})) {
        padded.emplace(op_.schema(), &stack_[first_]);
      }
      widen_softmax(name_, stack_.data() + first_);
      call_cpu_kernel(op_, &stack_);
    }

    twins_.apply_resizes();
    for (size_t index = first_; index < stack_.size(); index++) {
      stack_[index] = map_tensors(stack_[index], [&](const Tensor& result) {
        return accessed_.emplace_back(twins_.on_device(result, device), /*writes=*/true).first;
      });
    }
    if (!name_.starts_with("empty")) {
      for (auto& [tensor, writes] : accessed_) {
        note_access(tensor, writes, name_, current_stream);
      }
    }
    if (host_waits_) {
      host_waits_for(current_stream, name_);
    }
  }

 private:
  IValue for_cpu(const Argument& argument, const IValue& value) {
    if (value.isDevice()) {
      require_same_device(with_index(value.toDevice()), argument);
      return Device(kCPU);
    }
    if (value.isGenerator()) {
      generator_ = value.toGenerator();
      return IValue();
    }
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && value.isList();
    // A CPU tensor of no dimensions passes as a number, except where a fused optimizer reads it on the device.
    bool takes_numbers = !writes && !(value.isList() && name_.starts_with("_fused")) &&
                         !starts_with_any(argument.name(), {"grad_scale", "found_inf"});
    return map_tensors(value, [&](const Tensor& tensor) {
      // A mask has to be counted, and indices on the CPU have to be copied.
      host_waits_ |= is_index && (tensor.scalar_type() == kBool || (tensor.is_cpu() && tensor.dim() > 0));
      if (tensor.is_cpu() && (is_index || (takes_numbers && tensor.dim() == 0))) {
        return tensor;
      }
      require_same_device(tensor.device(), argument);
      accessed_.emplace_back(tensor, writes);
      return twins_.on_cpu(tensor);
    });
  }

  void require_same_device(Device device, const Argument& argument) {
    TORCH_CHECK(device.is_cuda() && device == device_.value_or(device),
                "Expected all tensors to be on the same device, but ", name_, "'s ", argument.name(), " is on ", device);
    device_ = device;
  }

  const OperatorHandle& op_;
  Stack& stack_;
  const string name_;
  const size_t first_;  // the place of the first argument on the stack, and then of the first result
  Twins twins_;
  std::optional<Device> device_;
  std::optional<at::Generator> generator_;
  std::vector<std::pair<Tensor, bool>> accessed_;  // each with whether it is written
  bool host_waits_ = false;
};

void call_kernel(const OperatorHandle& op, Stack* stack) { KernelCall(op, stack).run(); }

void start_copy_to_pinned(const Tensor& target, const Tensor& values) {
  CopyInFlight copy{relabelled(target, target.storage(), DispatchKey::CPU), values.clone(),
                    latest_work(current_stream)};
  copy.hide();
  Locked locked;
  copies_in_flight.push_back(copy);
}

// The device sees the copies into pinned memory that its stream has made, although the host does not yet.
void copy_from_host(const Tensor& target, const Tensor& source) {
  Locked locked;
  std::vector<CopyInFlight> earlier;
  std::ranges::copy_if(copies_in_flight, std::back_inserter(earlier), [&](const CopyInFlight& copy) {
    return copy.target.is_alias_of(source) && happens_before(copy.moment, current_stream);
  });
  std::ranges::for_each(earlier, &CopyInFlight::deliver);
  target.copy_(source);
  std::ranges::for_each(earlier, &CopyInFlight::hide);
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) {
    return target;
  }
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (source.is_cuda()) {
    note_access(source, /*writes=*/false, "copy_", current_stream);
  }
  if (target.is_cuda()) {
    note_access(target, /*writes=*/true, "copy_", current_stream);
  }
  Twins twins;
  if (source.is_cpu()) {
    copy_from_host(twins.on_cpu(target), source);
    if (!non_blocking) {
      host_waits_for(current_stream, "a blocking copy to the device");
    }
  } else if (target.is_cuda()) {
    twins.on_cpu(target).copy_(twins.on_cpu(source));
  } else if (non_blocking && is_pinned(target.storage().data()) && target.is_contiguous()) {
    start_copy_to_pinned(target, twins.on_cpu(source));
  } else {
    host_waits_for(current_stream, "a copy to the host");
    target.copy_(twins.on_cpu(source));
  }
  return target;
}

}  // namespace simulated_gpu
