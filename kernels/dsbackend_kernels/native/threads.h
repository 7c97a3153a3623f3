// Splitting a loop over torch's number of threads.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <numeric>
#include <system_error>
#include <thread>
#include <vector>

// Set from torch.get_num_threads() on entry to each kernel.
inline thread_local int thread_limit = 1;

// Below this many elements a second thread costs more than it saves.
constexpr int64_t kElementsPerThread = 1 << 15;

// We borrow the OpenMP team that torch has loaded, through its stable entry point: threads of our own would compete
// with torch's, which spin between ops. OpenMP hangs in a forked child, so there we start threads for each call.
using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
inline OpenMpParallel openmp_parallel = nullptr;

inline void find_threads() {
  openmp_parallel = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  pthread_atfork(nullptr, nullptr, [] { openmp_parallel = nullptr; });
}

// Runs task(0) to task(count - 1). Tasks must not throw. Threads claim them, as we may get fewer than we ask for.
inline void run_tasks(int count, const std::function<void(int)>& task) {
  std::atomic<int> next{0};
  auto work = [&] {
    for (int index = next++; index < count; index = next++) task(index);
  };
  if (count <= 1) return work();
  if (openmp_parallel) {
    // Always the whole team: resizing it would end and restart threads.
    return openmp_parallel([](void* call) { (*static_cast<decltype(work)*>(call))(); }, &work, thread_limit, 0);
  }
  std::vector<std::thread> threads;
  threads.reserve(count - 1);
  try {
    while (int(threads.size()) < count - 1) threads.emplace_back(work);
  } catch (const std::system_error&) {  // The process is at its thread limit.
  }
  work();
  for (std::thread& thread : threads) thread.join();
}

// Cuts `items` rows or blocks of `item_size` elements into one range per thread.
struct Split {
  int64_t items;
  int parts;

  Split(int64_t items, int64_t item_size) : items(items) {
    parts = int(std::clamp<int64_t>(std::min(items, items * item_size / kElementsPerThread), 1, thread_limit));
  }

  // Calls body(begin, end, part) for each range.
  template <class Body>
  void run(Body body) const {
    run_tasks(parts, [&](int part) { body(items * part / parts, items * (part + 1) / parts, part); });
  }
};

// Calls body(begin, end) on ranges of elements that start on a cache line.
template <class Body>
void parallel_elements(int64_t size, Body body) {
  constexpr int64_t kBlock = 64;
  Split((size + kBlock - 1) / kBlock, kBlock).run([&](int64_t begin, int64_t end, int) {
    body(begin * kBlock, std::min(end * kBlock, size));
  });
}

// Sums of squares are taken in fp32 over blocks this long and in double across them, so length costs no accuracy.
constexpr int64_t kSumBlock = 4096;

inline double total_of(const std::vector<double>& parts) { return std::accumulate(parts.begin(), parts.end(), 0.0); }
