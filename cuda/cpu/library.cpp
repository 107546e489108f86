// The C interface of the CPU build. Each function returns whether it had the memory to finish.
#include "lookup.h"
#include "step.h"

#include "../item_kernels.h"

using namespace gpuemb;

namespace {

template <class Run>
bool run_items(i64 count, i64 least_task_items, int threads, Run run) {
  // Long tasks keep threads on different tables, and so off each other's counters.
  const i64 task_items = greater(least_task_items, count / (4 * threads));
  return run_tasks((count + task_items - 1) / task_items, threads, [&](i64 task) {
    for (i64 item = task * task_items, end = lesser(item + task_items, count); item < end; ++item) run(item);
  });
}

template <class Run>
bool find_items(const Items& items, i64 count, int threads, Run run) {
  const Table table = items.group.tables[items.table];
  return run_items((count + kRun - 1) / kRun, 4, threads, [&](i64 number) {
    const i64 first = number * kRun;
    const int length = lesser<i64>(kRun, count - first);
    const u64* ids = items.ids + first;
    u64 values[kRun];
    find_run(table, length, [&](int index) { return ids[index]; }, values);
    if (table.ttl_ms) prefetch_headers(table, length, values);
    for (int index = 0; index < length; ++index) run(first + index, values[index]);
  });
}

template <class Run>
bool place_items(const Items& items, i64 count, int threads, Run run) {
  // Long tasks keep threads on different pages of a new index, which they fault in.
  const i64 length = std::clamp<i64>(count / (2 * threads), 1 << 10, 1 << 15);
  return run_tasks((count + length - 1) / length, threads, [&](i64 task) {
    Inserter inserter(items.group);
    for (i64 item = task * length, end = lesser(item + length, count); item < end; ++item) run(item, inserter);
  });
}

void evict(const Table& table) {
  Counters& counters = *table.counters;
  while (victims_due(table) > 0) {
    if (counters.next_victim + kRowsAhead < table.victim_count)
      prefetch(first_bucket(table, index_hash(table, table.victims[counters.next_victim + kRowsAhead].id)));
    counters.evicted += evict_victim(table, counters.next_victim++);
  }
}

}  // namespace

#define GPUEMB_EXPORT extern "C" __attribute__((visibility("default"))) int

GPUEMB_EXPORT gpuemb_forward(const Lookup* lookup, const i64* lengths, int threads) try {
  return forward(*lookup, lengths, threads);
} catch (const std::bad_alloc&) {
  return false;
}
GPUEMB_EXPORT gpuemb_step(const CpuStep* step, int threads) { return run_step(*step, threads); }
GPUEMB_EXPORT gpuemb_wait(void (*wait)(), int threads) { return with_threads_asleep(wait, threads), true; }
GPUEMB_EXPORT gpuemb_evict(const Items* items, int threads) {
  return run_tasks(items->group.table_count, threads, [&](i64 table) { evict(items->group.tables[table]); });
}

#define GPUEMB_ITEM(name)                                                         \
  GPUEMB_EXPORT gpuemb_##name(const Items* items, i64 count, int threads) {       \
    return run_items(count, 512, threads, [&](i64 item) { name(*items, item); }); \
  }
#define GPUEMB_ROW(name, Arguments)                                                            \
  GPUEMB_EXPORT gpuemb_##name(const Arguments* arguments, i64 count, int threads) {            \
    return run_items(count, 256, threads, [&](i64 item) { name(*arguments, item, Lanes{}); }); \
  }
#define GPUEMB_PLACING(name)                                                                                         \
  GPUEMB_EXPORT gpuemb_##name(const Items* items, i64 count, int threads) {                                          \
    return place_items(*items, count, threads, [&](i64 item, Inserter& inserter) { name(*items, item, inserter); }); \
  }
#define GPUEMB_FINDING(name)                                                                            \
  GPUEMB_EXPORT gpuemb_##name(const Items* items, i64 count, int threads) {                             \
    return find_items(*items, count, threads, [&](i64 item, u64 value) { name(*items, item, value); }); \
  }
GPUEMB_ITEM_KERNELS(GPUEMB_ITEM, GPUEMB_ROW, GPUEMB_FINDING, GPUEMB_PLACING)
