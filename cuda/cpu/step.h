// The CPU schedule of a step. A task owns a table, or the ids of a table that hash to one part. It sorts its
// occurrences by id, keeping their order, so sums come out the same at any thread count.
#pragma once

#include <utility>

#include "batched.h"

namespace gpuemb {

// Beyond kMostTaskIds a task's scratch leaves the cache. But each part reads all of its table's ids, so
// kMostCacheParts bounds the parts made for that reason.
constexpr i64 kLeastTaskIds = 1024, kMostTaskIds = 1 << 17, kMostCacheParts = 16;
constexpr int kUpdatesAhead = 32;

// One feature of one queued batch.
struct Use {
  const Batch* batch;
  const Feature* feature;
  i64 begin, end;

  const Occurrence* trace() const { return batch->trace + feature->layer * batch->id_count; }
};

struct StepTask {
  i32 table;
  u32 part, parts;
  i64 ids;
  const Use *first_use, *end_use;
  const u32* positions;  // when parts > 1: the part's positions, use after use, and how many each use has
  const u32* use_counts;
};

struct Distinct {
  u64 id;
  u32 count;
  u32 end;  // of its contributions
};

struct Sorted {
  Distinct* distinct;
  u32 count;
  Contribution* contributions;
};

// visit(use, position) for each occurrence of the task, in order.
template <class Visit>
GPUEMB_FN void each_occurrence(const StepTask& task, Visit visit) {
  const u32 *position = task.positions, *count = task.use_counts;
  for (const Use* use = task.first_use; use != task.end_use; ++use) {
    const Batch batch = *use->batch;
    const Feature feature = *use->feature;
    const Occurrence* trace = use->trace();
    if (task.parts == 1) {
      for (i64 at = use->begin, end = use->end; at < end; ++at)
        if (trace[at].bag >= 0) visit(batch, feature, trace[at], at);
    } else {
      for (const u32* end = position + *count++; position != end; ++position)
        visit(batch, feature, trace[*position], *position);
    }
  }
}

inline StepTask select_part(const Table& table, StepTask task) {
  thread_local Scratch<u32> position_scratch, count_scratch;
  u32 *position = position_scratch.take(task.ids + 1), *count = count_scratch.take(task.end_use - task.first_use);
  task.positions = position;
  task.use_counts = count;
  const u64 multiplier = mix(table.salt) | 1;
  for (const Use* use = task.first_use; use != task.end_use; ++use) {
    const u32* const first = position;
    const Occurrence* trace = use->trace();
    for (i64 at = use->begin, end = use->end; at < end; ++at) {
      *position = at;
      position += ((trace[at].id * multiplier >> 32) * task.parts >> 32 == task.part) & (trace[at].bag >= 0);
    }
    *count++ = position - first;
  }
  task.ids = position - task.positions;
  return task;
}

// A quicker hash than `mix`, for a table that lasts one step.
GPUEMB_FN u64 scatter(u64 bits) {
  const unsigned __int128 product = static_cast<unsigned __int128>(bits) * 0x9e3779b97f4a7c15ull;
  return u64(product >> 64) ^ u64(product) >> 32;
}

inline Sorted sort_by_id(const Table& table, const StepTask& task, bool with_contributions) {
  thread_local Scratch<u32> slot_scratch, member_scratch;
  thread_local Scratch<Distinct> distinct_scratch;
  thread_local Scratch<Contribution> contribution_scratch;
  const int bits = 64 - __builtin_clzll(task.ids * 2 + 7);
  const u64 mask = (1ull << bits) - 1, salt = table.salt;
  u32* slots = slot_scratch.take(mask + 1);
  u32* const members = member_scratch.take(task.ids + 1);
  Distinct* distinct = distinct_scratch.take(task.ids + 2);
  Contribution* contributions = contribution_scratch.take(task.ids + kRowsAhead);
  std::memset(slots, 0, (mask + 1) * sizeof *slots);

  // An empty slot points at entry 0, which is made to match: new and seen ids then take the same branch.
  u32 next = 1, *member = members;
  each_occurrence(task, [&](const Batch&, const Feature&, const Occurrence& occurrence, i64) GPUEMB_INLINED {
    const u64 id = distinct[0].id = occurrence.id;
    u64 slot = scatter(id ^ salt) & mask;
    while (distinct[slots[slot]].id != id) slot = (slot + 1) & mask;
    const u32 known = slots[slot], number = known | (next & -u32(!known));
    distinct[next] = {id, 0, 0};
    next += !known;
    slots[slot] = *member++ = number;
  });
  if (!with_contributions) return {distinct + 1, next - 1, nullptr};
  for (const u32* counted = members; counted != member; ++counted) ++distinct[*counted].count;

  u32 start = 0;
  for (u32 number = 1; number < next; ++number) {
    distinct[number].end = start;
    start += distinct[number].count;
  }
  member = members;
  each_occurrence(
      task, [&](const Batch& batch, const Feature& feature, const Occurrence& occurrence, i64 position) GPUEMB_INLINED {
        contributions[distinct[*member++].end++] = contribution_of(batch, feature, occurrence, position);
      });
  std::fill_n(contributions + start, kRowsAhead, Contribution{});
  return {distinct + 1, next - 1, contributions};
}

GPUEMB_FN Update update_of(const Distinct& one, u32 row, bool fresh, u16 table = 0) {
  return {one.id, row, one.end - one.count, one.count, table, fresh};
}

// Turns up to kRun distinct ids into updates, and returns the end of those.
inline Update* resolve_run(const Step& step, i32 table_index, const Distinct* distinct, int count, Update* updates,
                           Tally& tally, std::vector<Placement>& placements) {
  const Table table = step.group.tables[table_index];
  const Moment moment = step.group.moment;
  u64 ids[kRun], values[kRun];
  for (int index = 0; index < count; ++index) ids[index] = distinct[index].id;
  find_run(table, count, [&](int index) { return ids[index]; }, values);
  if (keeps_times(table) || moment.stamp) prefetch_headers(table, count, values);
  for (int index = 0; moment.stamp && index < count; ++index) prefetch(&block_of(table, any_row(values[index])).stamp);

  // Ids with live rows get a loop of their own, whose branches are predictable.
  int live[kRun], others[kRun], live_count = 0, other_count = 0;
  for (int index = 0; index < count; ++index) {
    // A value with no row reads this thread's own time, because row 0's may be changing.
    const i64* const times[] = {&moment.now, &header_of(table, any_row(values[index])).touched};
    const bool is_row = has_row(values[index]);
    const bool is_live = is_row & !(table.ttl_ms && has_expired(table, *times[is_row], moment.now));
    live[live_count] = others[other_count] = index;
    live_count += is_live, other_count += !is_live;
  }
  // Copied at the end: reading one back at once would wait for the stores to headers before it.
  Placement noted[kRun], *placement = noted;
  for (const int* index = live; index != live + live_count; ++index) {
    const u32 row = u32(values[*index]) - 1;
    touch(table, moment, row);
    *updates++ = update_of(distinct[*index], row, false);
  }

  Verdict verdicts[kRun];
  u32 needy = 0, served = 0;
  for (int number = 0; number < other_count; ++number) {
    const Distinct& one = distinct[others[number]];
    verdicts[number] = judge(table, moment, step.rule == kAssign, one.id, one.count, values[others[number]], tally);
    needy += verdicts[number].needs_row();
  }
  const Reservation rows = needy ? reserve_rows(table, needy) : Reservation{};
  for (int number = 0; number < other_count; ++number) {
    const Distinct& one = distinct[others[number]];
    Verdict& verdict = verdicts[number];
    if (verdict.needs_row() && (verdict.row = rows.row(table, served++)) == kNoRow) report(step.group, kNoRoom);
    u64* entry = values[others[number]] ? find(table, one.id) : nullptr;
    placement->table = table_index;
    placement += apply_verdict(table, moment, one.id, entry, verdict, *placement);
    *updates = update_of(one, verdict.row, verdict.fresh);
    updates += verdict.row != kNoRow;
  }
  placements.insert(placements.end(), noted, placement);
  return updates;
}

template <class Shape>
__attribute__((noinline, flatten)) void update_rows(const Step& step, const Table& shared_table, const Shape shape,
                                                    const Update* update, const Update* end,
                                                    const Contribution* contributions) {
  const Table table = shared_table;
  const Moment moment = step.group.moment;
  const int rule = step.rule;
  const float factor = step.factor ? *step.factor : 1.f;
  const Update* fetched = uses_rows(rule) ? update : end;
  const auto fetch_next = [&] {
    if (fetched == end) return;
    shape.prefetch_weights(reinterpret_cast<u64>(weights_of(table, fetched->row)));
    prefetch(state_of(table, fetched++->row), table.state_floats * 4);
  };
  for (int ahead = 0; ahead < kUpdatesAhead; ++ahead) fetch_next();
  for (int ahead = 0; ahead < kRowsAhead; ++ahead) shape.prefetch_floats(contributions[ahead].gradient);
  for (; update != end; ++update) {
    fetch_next();
    apply_update(step, table, moment, shape, rule, factor, *update, contributions + update->first);
  }
}

// kDistinct, with one atomic for each owner instead of one for each id.
inline void list_distinct(const Step& step, i32 table, const Sorted& sorted) {
  Collection* collections = step.collections + u64(table) * step.owners;
  const Distinct* const end = sorted.distinct + sorted.count;
  std::vector<i64> next(step.owners);
  for (Distinct* one = sorted.distinct; one != end; ++one) ++next[one->end = owner_of(one->id, step.owners)];
  for (u32 owner = 0; owner < step.owners; ++owner) next[owner] = atomic_add(&collections[owner].size, next[owner]);
  for (const Distinct* one = sorted.distinct; one != end; ++one)
    if (const Collection& collection = collections[one->end]; next[one->end] < collection.capacity)
      collection.ids[next[one->end]++] = one->id;
}

inline void run_step_task(const Step& step, const StepTask& task, std::vector<Placement>& placements) {
  thread_local Scratch<Update> scratch;
  const Table& table = step.group.tables[task.table];
  const Sorted sorted = sort_by_id(table, task.parts == 1 ? task : select_part(table, task), step.rule != kDistinct);
  if (step.rule == kDistinct) return list_distinct(step, task.table, sorted);
  Update *const updates = scratch.take(sorted.count + 1), *end = updates;
  if (!uses_rows(step.rule)) {
    for (const Distinct* one = sorted.distinct; one != sorted.distinct + sorted.count; ++one)
      *end++ = update_of(*one, one->count, false, task.table);
  } else {
    Tally tally;
    for (u32 first = 0; first < sorted.count; first += kRun)
      end = resolve_run(step, task.table, sorted.distinct + first, lesser<u32>(kRun, sorted.count - first), end, tally,
                        placements);
    if (tally.waiting) atomic_add(&table.counters->waiting, i64(tally.waiting));
    if (tally.expired) atomic_add(&table.counters->expired, i64(tally.expired));
  }
  with_shape(table, [&](auto shape) { update_rows(step, table, shape, updates, end, sorted.contributions); });
}

inline void place_all(const Group& group, const std::vector<Placement>& placements) {
  Inserter inserter(group);
  for (const Placement& placement : placements) carry_out(group, placement, inserter);
}

inline std::vector<Use> uses_by_table(const CpuStep& step) {
  std::vector<Use> uses;
  for (const Batch* batch = step.batches; batch != step.batches + step.batch_count; ++batch)
    for (const Feature* feature = batch->features; feature != batch->features + batch->feature_count; ++feature)
      uses.push_back({batch, feature, batch->bounds[1 + 2 * feature->source], batch->bounds[2 + 2 * feature->source]});
  const auto by_table = [](const Use& a, const Use& b) { return a.feature->table < b.feature->table; };
  if (!std::is_sorted(uses.begin(), uses.end(), by_table)) std::stable_sort(uses.begin(), uses.end(), by_table);
  return uses;
}

inline bool run_step(const CpuStep& step, int threads) {
  const std::vector<Use> uses = uses_by_table(step);
  i64 all_ids = 0;
  for (const Use& use : uses) all_ids += use.end - use.begin;
  if (all_ids < kLeastTaskIds) threads = 1;

  std::vector<StepTask> tasks;
  for (const Use *use = uses.data(), *end = use + uses.size(); use != end;) {
    StepTask task{use->feature->table, 0, 1, 0, use, use, nullptr, nullptr};
    for (; use != end && use->feature->table == task.table; ++use) task.ids += use->end - use->begin;
    if (!task.ids) continue;
    task.end_use = use;
    const i64 share = greater(lesser((task.ids * threads + all_ids / 2) / all_ids, task.ids / kLeastTaskIds), 1ll);
    task.parts = share * greater(lesser(task.ids / kMostTaskIds, kMostCacheParts) / share, 1ll);
    for (; task.part < task.parts; ++task.part) tasks.push_back(task);
  }

  std::vector<std::vector<Placement>> placements(tasks.size());
  const bool completed = run_tasks(tasks.size(), threads, [&](i64 index) {
    std::vector<Placement> own;  // not placements[index], which shares a cache line with other tasks'
    run_step_task(step.step, tasks[index], own);
    // A task that owns its whole table is in the placing phase as soon as it is done itself.
    if (tasks[index].parts == 1) return place_all(step.step.group, own);
    placements[index] = std::move(own);
  });
  if (std::any_of(placements.begin(), placements.end(), [](const auto& list) { return !list.empty(); }))
    run_tasks(tasks.size(), threads, [&](i64 index) { place_all(step.step.group, placements[index]); });
  return completed;
}

}  // namespace gpuemb
