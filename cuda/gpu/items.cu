// The GPU schedule of the item kernels and eviction.
#include "platform.h"

#include "../item_kernels.h"

using namespace gpuemb;

#define GPUEMB_ITEM(name)                                                                     \
  GPUEMB_KERNEL gpuemb_##name(const Items items, i64 count) {                                 \
    for (i64 item = thread_number(); item < count; item += thread_count()) name(items, item); \
  }
#define GPUEMB_ROW(name, Arguments)                                                                              \
  GPUEMB_KERNEL gpuemb_##name(const Arguments arguments, i64 count, i64 dim) {                                   \
    const Lanes lanes(dim);                                                                                      \
    for (i64 item = lanes.first_item(); item < count; item += lanes.item_stride()) name(arguments, item, lanes); \
  }
#define GPUEMB_PLACING(name)                                                                                   \
  GPUEMB_KERNEL gpuemb_##name(const Items items, i64 count) {                                                  \
    for (i64 item = thread_number(); item < count; item += thread_count())                                     \
      name(items, item, [&](const Table& table, u64 id, u64 value) { place(items.group, table, id, value); }); \
  }
#define GPUEMB_FINDING(name)                                                     \
  GPUEMB_KERNEL gpuemb_##name(const Items items, i64 count) {                    \
    for (i64 item = thread_number(); item < count; item += thread_count()) {     \
      const u64* entry = find(items.group.tables[items.table], items.ids[item]); \
      name(items, item, entry ? atomic_load(entry) : 0);                         \
    }                                                                            \
  }
GPUEMB_ITEM_KERNELS(GPUEMB_ITEM, GPUEMB_ROW, GPUEMB_FINDING, GPUEMB_PLACING)

// One block for each table.
GPUEMB_KERNEL gpuemb_evict(const Items items) {
  const Table& table = items.group.tables[blockIdx.x];
  i32 evicted = 0;
  for (;;) {
    const i64 first = atomic_load(&table.counters->next_victim), due = victims_due(table);
    __syncthreads();
    if (due <= 0) break;
    for (i64 index = threadIdx.x; index < due; index += blockDim.x) evicted += evict_victim(table, first + index);
    if (threadIdx.x == 0) atomic_store(&table.counters->next_victim, first + due);
    __syncthreads();
  }
  warp_add(&table.counters->evicted, evicted);
}
