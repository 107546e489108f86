// Running tasks on several threads, and the scratch memory that each keeps between calls.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <shared_mutex>
#include <thread>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "platform.h"

namespace gpuemb {

// Each thread starts on its own range of the tasks, and then helps with the others. So a table tends to meet the same
// core, and its cache, in a lookup, in the step and in the next batch.
class TaskRanges {
 public:
  TaskRanges(i64 tasks, int threads) : count_(std::clamp<i64>(std::min<i64>(threads, tasks), 1, kMostRanges)) {
    for (int index = 0; index < count_; ++index) {
      ranges_[index].next = tasks * index / count_;
      ranges_[index].end = tasks * (index + 1) / count_;
    }
  }

  template <class Run>
  void work(int thread, Run& run) {
    for (int turn = 0; turn < count_; ++turn) {
      Range& range = ranges_[(thread + turn) % count_];
      for (i64 task; atomic_load(&range.next) < range.end && (task = atomic_add(&range.next, 1ll)) < range.end;)
        run(task);
    }
  }

 private:
  static constexpr i64 kMostRanges = 32;
  struct alignas(64) Range {
    i64 next, end;
  };
  Range ranges_[kMostRanges];
  const int count_;
};

// Calls run(task) for each task, in any order. False if memory ran out.
template <class Run>
bool run_tasks(i64 tasks, int threads, Run run) {
  TaskRanges ranges(tasks, threads);
  std::atomic<bool> completed{true};
  const auto work = [&](int thread) {
    try {
      ranges.work(thread, run);
    } catch (const std::bad_alloc&) {
      completed = false;
    }
  };
  if (tasks < 2 || threads < 2) {
    work(0);
    return completed;
  }
#ifdef _OPENMP
  // Always torch's own team size: OpenMP ends and restarts threads when it changes.
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> others;
  while (i64(others.size()) + 1 < std::min<i64>(threads, tasks)) others.emplace_back(work, others.size() + 1);
  work(0);
  for (std::thread& other : others) other.join();
#endif
  return completed;
}

// Calls wait() on this thread, while the others sleep. Between parallel regions they would spin for milliseconds.
inline void with_threads_asleep(void (*wait)(), [[maybe_unused]] int threads) {
#ifdef _OPENMP
  std::shared_mutex waiting;
  waiting.lock();
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num()) {
    const std::shared_lock asleep(waiting);
  } else {
    wait();
    waiting.unlock();
  }
#else
  wait();
#endif
}

// Uninitialised memory that is kept for the next call, unless one outsized call grew it.
template <class T>
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  T* take(i64 count) {
    if (count > capacity_ || (capacity_ > kAlwaysKept && count < capacity_ / 64)) {
      std::free(data_);
      capacity_ = count + count / 4;
      data_ = static_cast<T*>(std::malloc(capacity_ * sizeof(T)));
      if (!data_) {
        capacity_ = 0;
        throw std::bad_alloc();
      }
    }
    return data_;
  }

 private:
  static constexpr i64 kAlwaysKept = 1 << 20;
  T* data_ = nullptr;
  i64 capacity_ = 0;
};

}  // namespace gpuemb
