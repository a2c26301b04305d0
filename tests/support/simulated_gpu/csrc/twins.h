// A device tensor lives in host memory. Its twin is a CPU tensor on the same bytes, which a CPU kernel can be given.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace simulated_gpu {

// A tensor with the dtype and geometry of `model`, on `storage`.
Tensor relabelled(const Tensor& model, Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// An operator's argument or result, with `function` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) {
    list.set(index, map_tensors(list.get(index), function));
  }
  return list;
}

// The twins of one call's tensors.
class Twins {
 public:
  Tensor on_cpu(const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      return tensor;
    }
    const Storage& storage = tensor.storage();
    TORCH_CHECK(tensor.numel() == 0 || storage.nbytes() > 0, "A kernel is given a tensor whose memory has been freed");
    Storage& twin = cpu_storages_[storage.unsafeGetStorageImpl()];
    if (!twin) {
      DataPtr borrowed(const_cast<void*>(storage.data()), kCPU);
      twin = Storage({}, storage.nbytes(), std::move(borrowed), GetCPUAllocator(), /*resizable=*/true);
      device_storages_[twin.unsafeGetStorageImpl()] = storage;
    }
    return pairs_.emplace_back(tensor, relabelled(tensor, twin, DispatchKey::CPU)).second;
  }

  // A kernel may resize its `out` arguments.
  void apply_resizes() {
    for (auto& [storage, twin] : cpu_storages_) {
      if (twin.data() != storage->data()) {
        reallocate(storage, twin.nbytes(), twin.data(), twin.nbytes());
      }
    }
    for (auto& [tensor, twin] : pairs_) {
      if (tensor.sizes() != twin.sizes()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides());
      }
    }
  }

  // The device tensor for a CPU kernel's result: one of the arguments, a view of one, or a copy in device memory.
  Tensor on_device(const Tensor& result, Device device) {
    for (auto& [tensor, twin] : pairs_) {
      if (twin.is_same(result)) {
        return tensor;
      }
    }
    Storage& storage = device_storages_[result.storage().unsafeGetStorageImpl()];
    if (!storage) {
      DeviceGuard guard(device);
      storage = Storage({}, result.storage().nbytes(), &device_memory, /*resizable=*/true);
      if (storage.nbytes() > 0) {
        memcpy(storage.mutable_data(), result.storage().data(), storage.nbytes());
      }
      results_.push_back(result);
    }
    return relabelled(result, storage, DispatchKey::CUDA);
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> pairs_;
  std::vector<Tensor> results_;  // kept alive, as the addresses of their storages are keys below
  std::map<StorageImpl*, Storage> cpu_storages_;
  std::map<StorageImpl*, Storage> device_storages_;
};

}  // namespace simulated_gpu
