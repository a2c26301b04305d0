// The order of work. Every kernel runs at once, and vector clocks tell what a real device could have done later.
#pragma once

#include "common.h"

namespace simulated_gpu {

constexpr int STREAM_COUNT = 64;
constexpr int DEFAULT_STREAM = 0;
constexpr int NCCL_STREAM = 1;
constexpr int POOL_STREAM = 2;
constexpr int FIRST_NEW_STREAM = 3;

// For each stream, how much of its work is known to be done.
struct Clock {
  std::array<int64_t, STREAM_COUNT> ticks{};

  void join(const Clock& other) {
    for (int stream = 0; stream < STREAM_COUNT; stream++) {
      ticks[stream] = std::max(ticks[stream], other.ticks[stream]);
    }
  }
};

// A place in one stream's queue.
struct Moment {
  int stream;
  int64_t tick;

  bool is_known_to(const Clock& clock) const { return tick <= clock.ticks[stream]; }
};

Clock stream_clocks[STREAM_COUNT];
Clock host_clock;

Moment latest_work(int stream) { return {stream, stream_clocks[stream].ticks[stream]}; }

Moment queue_work(int stream) { return {stream, ++stream_clocks[stream].ticks[stream]}; }

// Whether work that is queued on `stream` now is sure to start after `moment`.
bool happens_before(const Moment& moment, int stream) {
  return moment.is_known_to(stream_clocks[stream]) || moment.is_known_to(host_clock);
}

void make_stream_wait(int stream, const Clock& clock) {
  Locked locked;
  stream_clocks[stream].join(clock);
}

// A copy into pinned memory that the host has not waited for. Until it does, the target holds NaN.
struct CopyInFlight {
  Tensor target;
  Tensor values;
  Moment moment;

  void deliver() const { target.copy_(values); }
  void hide() const { memset(target.data_ptr(), 0xFF, target.nbytes()); }  // NaN in every float type
};

auto& copies_in_flight = immortal<std::vector<CopyInFlight>>();

// The host learns that all work up to `clock` is done, so the copies among that work arrive.
void host_catches_up(const Clock& clock) {
  std::vector<CopyInFlight> arrived;
  {
    Locked locked;
    host_clock.join(clock);
    auto tail = std::ranges::stable_partition(
        copies_in_flight, [](const CopyInFlight& copy) { return !copy.moment.is_known_to(host_clock); });
    arrived.assign(tail.begin(), tail.end());
    copies_in_flight.erase(tail.begin(), tail.end());
  }
  std::ranges::for_each(arrived, &CopyInFlight::deliver);
}

// Python's. It warns under torch.cuda.set_sync_debug_mode("warn"), and returns whether a wait is an error.
bool (*on_host_wait)(const char* cause);

void report_host_wait(const string& cause) {
  bool is_forbidden = on_host_wait(cause.c_str());
  TORCH_CHECK(!is_forbidden, "called a synchronizing CUDA operation: ", cause);
}

void host_waits_for(int stream, const string& cause) {
  report_host_wait(cause);
  host_catches_up(stream_clocks[stream]);
}

}  // namespace simulated_gpu
