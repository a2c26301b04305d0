// Device memory and pinned memory. Each block remembers who has used it, which is how races are found.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bitset>
#include <map>

#include "order.h"

namespace simulated_gpu {

// One kernel's reading or writing of a range of bytes in a block.
struct Access {
  size_t begin;
  size_t end;
  bool writes;
  Moment moment;
  string kernel;

  bool overlaps(const Access& other) const { return begin < other.end && other.begin < end; }
  bool covers(const Access& other) const { return begin <= other.begin && other.end <= end; }
  string describe() const { return str(kernel, " on stream ", moment.stream); }
};

struct Block {
  size_t size;
  bool is_pinned;
  int stream;  // that allocated it, and that CUDA's allocator would hand it to again
  std::bitset<STREAM_COUNT> recorded_streams;
  std::vector<Access> accesses;
};

auto& blocks = immortal<std::map<const char*, Block>>();
// For each stream, the accesses by other streams that may still be under way in memory that it has freed.
auto& accesses_to_freed = immortal<std::array<std::vector<Access>, STREAM_COUNT>>();

int64_t allocated_bytes = 0;
int64_t peak_bytes = 0;
int64_t cap_bytes = INT64_MAX;
bool is_forked = false;

// CUDA's allocator rounds every request up in this way.
size_t rounded_size(size_t size) { return (size + 511) / 512 * 512; }

Block* block_at(const void* start) {
  auto found = blocks.find(static_cast<const char*>(start));
  return found == blocks.end() ? nullptr : &found->second;
}

void release(void* data) {
  Locked locked;
  Block block = std::move(blocks.extract(static_cast<char*>(data)).mapped());
  if (!block.is_pinned) {
    allocated_bytes -= rounded_size(block.size);
  }
  for (const Access& access : block.accesses) {
    if (!happens_before(access.moment, block.stream) && !block.recorded_streams[access.moment.stream]) {
      accesses_to_freed[block.stream].push_back(access);
    }
  }
  free_cpu(data);
}

struct HostBackedAllocator : Allocator {
  void copy_data(void* target, const void* source, size_t count) const override { memcpy(target, source, count); }

  static DataPtr new_block(size_t size, Device device) {
    TORCH_CHECK(!is_forked, "Cannot re-initialize CUDA in forked subprocess");
    if (size == 0) {
      return {nullptr, device};
    }
    char* data = static_cast<char*>(alloc_cpu(size));
    blocks[data] = {.size = size, .is_pinned = device.is_cpu(), .stream = current_stream};
    return {data, data, release, device};
  }
};

struct DeviceMemory : HostBackedAllocator {
  DataPtr allocate(size_t size) override {
    Locked locked;
    int64_t needed = allocated_bytes + rounded_size(size);
    TORCH_CHECK_WITH(OutOfMemoryError, size == 0 || needed <= cap_bytes, "CUDA out of memory. Tried to allocate ", size,
                     " bytes. Of the simulated GPU's ", cap_bytes, " bytes, ", allocated_bytes, " are in use.");
    if (size > 0) {
      check_reuse();
    }
    DataPtr data = new_block(size, Device(kCUDA, current_device));
    allocated_bytes = needed;
    peak_bytes = std::max(peak_bytes, needed);
    return data;
  }

  // Any allocation could get any memory that its stream has freed.
  static void check_reuse() {
    for (const Access& access : std::exchange(accesses_to_freed[current_stream], {})) {
      if (!happens_before(access.moment, current_stream)) {
        fail_with_race(str("stream ", current_stream, " may reuse memory that is still needed by ", access.describe()));
      }
    }
  }
} device_memory;

struct PinnedMemory : HostBackedAllocator {
  DataPtr allocate(size_t size) override {
    Locked locked;
    return new_block(size, kCPU);
  }
} pinned_memory;

bool is_pinned(const void* data) {
  Locked locked;
  auto next = blocks.upper_bound(static_cast<const char*>(data));
  if (next == blocks.begin()) {
    return false;
  }
  const auto& [start, block] = *std::prev(next);
  return block.is_pinned && data < start + block.size;
}

// Give a storage new memory, and copy into it as much of `contents` as fits.
void reallocate(StorageImpl* storage, size_t size, const void* contents, size_t contents_size) {
  DeviceGuard on_device(storage->device());
  DataPtr data = device_memory.allocate(size);
  if (contents != nullptr && size > 0) {
    memcpy(data.get(), contents, std::min(size, contents_size));
  }
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

void record_stream(const void* data, int stream) {
  Locked locked;
  if (Block* block = block_at(data)) {
    block->recorded_streams.set(stream);
  }
}

// Note that a kernel uses a tensor. It is a race if another stream may be using it too, and either of them writes.
void note_access(const Tensor& tensor, bool writes, const string& kernel, int stream) {
  Locked locked;
  Block* block = tensor.numel() > 0 ? block_at(tensor.storage().data()) : nullptr;
  if (block == nullptr) {
    return;
  }
  int64_t last = tensor.storage_offset();
  for (int dim = 0; dim < tensor.dim(); dim++) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  Access access{tensor.storage_offset() * tensor.itemsize(), (last + 1) * tensor.itemsize(), writes, queue_work(stream),
                kernel};

  for (const Access& earlier : block->accesses) {
    if (access.overlaps(earlier) && (writes || earlier.writes) && !happens_before(earlier.moment, stream)) {
      fail_with_race(str(access.describe(), " does not wait for ", earlier.describe()));
    }
  }
  // Whatever would race with one of these from now on also races with the new access.
  std::erase_if(block->accesses, [&](const Access& earlier) {
    return access.covers(earlier) && (writes || (!earlier.writes && earlier.moment.stream == stream));
  });
  block->accesses.push_back(access);
}

}  // namespace simulated_gpu
