// The layouts and constants that Python and the kernels share. gpuemb/kernels/abi.py reads this file, so it
// holds only enums with plain values and structs with one field a line.
#pragma once

namespace gpuemb {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// An int8 row is an fp32 scale, then its bytes. It can be written and read, but not trained.
enum Format { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2, kInt8 = 3 };
enum Mode { kUnpooled = 0, kSum = 1, kMean = 2, kMax = 3 };
enum Distribution { kConstant = 0, kUniform = 1, kNormal = 2 };
enum Fault { kNoFault = 0, kBadOffsets = 1, kNoRoom = 2, kNotRefreshed = 3 };

// What a missing id reads: zeros, what eval() shows, or what training shows.
enum Purpose { kRead = 0, kInfer = 1, kTrain = 2 };

// What a step does with the gradients of each distinct id. kAssign serves write(). From kMeasure on, rules leave the
// tables alone: they give the gradient's norm, the summed gradients, or only the distinct ids.
enum Rule {
  kSgd = 0,
  kAdagrad = 1,
  kRowwiseAdagrad = 2,
  kAdam = 3,
  kFtrl = 4,
  kAssign = 5,
  kMeasure = 6,
  kCollect = 7,
  kDistinct = 8
};

enum Sizes {
  kBucketSlots = 4,
  kBlockRows = 32,
  kRunBlocks = 16,
  kHeatLevels = 256,
  kSweptBuckets = 8,
  // A time is milliseconds << kTickBits, plus a tick that orders the steps within one millisecond.
  kTickBits = 20,
  // On the GPU, an id with more gradients than this is summed in parts.
  kHotCount = 32
};

// One cache line. A slot is empty when its value is 0, so every key is a legal id.
struct alignas(64) Bucket {
  u64 keys[4];
  u64 values[4];
};

struct Header {
  u64 id;       // of a free row: its position in the free list
  i64 touched;  // 0 when the row is free
  u32 stamp;    // of the last change
  u32 heat;
};

// Bounds over kBlockRows headers, so that scans skip most of a table.
struct Block {
  i64 oldest;
  u32 stamp;
};

// Weights and state are in HBM or in host memory; the rest is always in HBM.
struct Slab {
  u8* weights;
  float* state;
  Header* headers;
  u32* free_list;
  Block* blocks;
};

struct alignas(64) Counters {
  i64 used_rows;  // rows ever handed out; those from here on are untouched
  i64 free_rows;
  i64 waiting;
  i64 stash_reach;
  i64 deleted;
  i64 expired;
  i64 evicted;
  i64 next_victim;
  i64 lookups;
  i64 unknown;
  i64 host_reads;
  i64 promoted;
  // Where sweeps go on, among blocks and among buckets. Each reads one of a pair and writes the other.
  i64 sweep_cursors[4];
};

struct Victim {
  u64 id;
  i64 touched;
};

struct Table {
  Bucket* buckets;
  const Slab* slabs;
  Counters* counters;
  u64* deletions;  // a ring, or null while nobody follows changes
  const Victim* victims;
  u64 salt;
  u64 seed;
  u64 padding_id;
  i64 ttl_ms;  // 0 turns off each of these three
  i64 window_ms;
  i64 max_rows;
  i64 deletion_slots;
  i64 victim_count;
  double admit_probability;
  u32 bucket_count;
  u32 capacity;
  u32 hbm_rows;  // rows below this number are in HBM
  u32 slab_shift;
  u32 admit_after;
  i32 dim;
  i32 format;
  i32 row_bytes;
  i32 state_floats;
  i32 has_padding;
  i32 shared;  // the one-row table that stands in for unknown ids, or -1
  i32 distribution;
  float center;
  float spread;
};

// All that changes from step to step.
struct Moment {
  i64 now;
  u64 step;
  u32 stamp;  // 0 while nobody follows changes
  u32 heat_epoch;
  float lr;
  float weight_decay;
  float eps;
  float initial_sum;
  float first_rate;   // Adam: 1 - beta1
  float second_rate;  // Adam: 1 - beta2
  float l1;
  float l2;
};

// Leads the arguments of every kernel.
struct Group {
  const Table* tables;
  u32* fault;            // in host memory
  u64* candidates;       // host rows that were read lately, or null while all rows are in HBM
  const Moment* replay;  // replaces `moment` in a CUDA graph, whose arguments are frozen
  Moment moment;
  u32 candidate_mask;
  i32 table_count;
};

// One key of a batch, read from one table.
struct Feature {
  i64 first_bag;
  i64 bags;
  i64 offset;  // of its outputs or their gradients, in bytes
  i64 stride;  // between them, in floats
  i32 table;
  i32 mode;
  i32 layer;   // features that read the same key keep their records in different layers
  i32 source;  // itself, or the feature whose unknown ids it takes to a shared row
  i32 shadow;  // the feature that takes its unknown ids, or -1
};

// What a forward pass notes of one id, for the step.
struct Occurrence {
  u64 id;
  i32 bag;  // -1 when it takes no gradient
  float scale;
};

struct Lookup {
  Group group;
  const Feature* features;
  const u64* ids;
  const i64* offsets;  // null when every bag has `width` ids
  const float* weights;
  u8* out;
  Occurrence* trace;  // [layers, id_count], or null
  i64* bounds;        // starts as zeros: whether the batch is bad, then each feature's first and end id
  u64* located;       // GPU scratch, [layers, id_count]
  i64 id_count;
  i64 offset_count;
  i64 width;
  i32 feature_count;
  i32 purpose;
  i32 ends_at_count;   // offsets come from lengths: the first is not read, and the last must be id_count
  i32 bypasses_cache;  // set by the CPU for outputs that would not fit in it
};

// The parts of a backward pass that need the rows themselves. `lookup.out` holds the gradient.
struct BagGradient {
  Lookup lookup;
  float* weight_gradients;  // [layers, id_count], or null
  float* routed;            // [layers, id_count, routed_stride], or null
  i64 routed_stride;
};

// One backward pass, queued.
struct Batch {
  const Feature* features;
  const Occurrence* trace;
  const i64* bounds;
  const u8* gradient;
  const float* routed;  // for max pooling, a gradient for each occurrence
  i64 routed_stride;
  i64 id_count;
  i64 first;  // the number of its first occurrence within the step
  i32 feature_count;
};

struct alignas(16) Contribution {
  const float* gradient;
  float scale;
  u32 occurrence;
};

// One distinct id of a step, with its run of contributions.
struct Update {
  u64 id;
  u32 row;  // under a rule that uses no rows: the number of occurrences
  u32 first;
  u32 count;
  u16 table;
  u16 fresh;
};

// Index work that must wait until no lookup is running.
struct Placement {
  u64 id;
  u64 value;  // 0: nothing to insert
  u32 table;
  u32 released_row;
};

// Where kCollect and kDistinct put the distinct ids that one owner holds of one table, in any order.
struct alignas(64) Collection {
  u64* ids;
  u32* counts;  // these two only under kCollect
  float* sums;
  i64 size;  // starts as 0, and may pass the capacity
  i64 capacity;
  i64 padding[3];
};

struct Step {
  Group group;
  const float* factor;      // on every gradient, or null
  float* measures;          // kMeasure: one for each occurrence, starting as zeros
  Collection* collections;  // [tables, owners]
  float norm_order;
  i32 rule;
  u32 owners;
};

struct CpuStep {
  Step step;
  const Batch* batches;
  i32 batch_count;
};

struct HotPart {
  u32 first;
  u32 count;
  u32 table;
};

struct StepTotals {
  u32 contributions;
  u32 updates;
  u32 placements;
  u32 hot_parts;
};

struct GpuStep {
  Step step;
  Batch batch;
  const Occurrence* trace;  // of all batches, end to end
  StepTotals* totals;       // these three start as zeros
  u32* counts;
  u64* slots;
  i32* leaders;  // the occurrence that stands for each occurrence's id, or -1
  u32* ranks;
  u32* starts;
  Contribution* contributions;  // those of occurrences, then those of hot parts
  Update* updates;
  Placement* placements;
  HotPart* hot_parts;
  float* part_sums;
  i64 part_stride;
  u32 occurrence_count;
  u32 slot_mask;
  i32 widest;
};

// The arguments of the kernels in item_kernels.h. Each uses the fields that its comment names.
struct Items {
  Group group;
  u64* ids;
  u32* rows;
  i64* values;
  float* weights;
  float* state;
  void* records;
  i64* found;  // how many results were appended
  i64 start;
  i64 span;
  i32 table;
  i32 rows_only;
};

}  // namespace gpuemb
