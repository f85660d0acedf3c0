#include "lookup.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

namespace coldrow {
namespace {

// Ids are handled this many at a time, in passes that each prefetch for the next.
constexpr size_t kChunkIds = 128;

// An unpooled lookup is a pooled one over bags of one id.
const std::array<int64_t, kChunkIds + 1> one_id_bags = [] {
  std::array<int64_t, kChunkIds + 1> offsets;
  std::iota(offsets.begin(), offsets.end(), 0);
  return offsets;
}();

// For each id of the current chunk.
struct Scratch {
  std::vector<const uint8_t*> rows;
  std::vector<uint64_t> keys;  // Zero unless the row belongs in the cache.
};
thread_local Scratch scratch;

const Slot::Range& range_of(const Slot& slot, uint64_t id) {
  const auto after = std::upper_bound(
      slot.ranges.begin() + 1, slot.ranges.end(), id,
      [](uint64_t row, const Slot::Range& range) { return row < range.first_row; });
  return after[-1];
}

RowCache* cache_of(const Slot& slot) {
  for (const Slot::Range& range : slot.ranges) {
    if (range.shard->cache) return range.shard->cache.get();
  }
  return nullptr;
}

inline void prefetch_bytes(const uint8_t* start, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(start + offset);
  __builtin_prefetch(start + bytes - 1);
}

void count_lookups(const Slot& slot, const Bags::Stream& stream) {
  for (const Slot::Range& range : slot.ranges) {
    const uint64_t rows = range.shard->rows;
    uint64_t count = 0;
    for (size_t index = 0; index < stream.id_count; ++index) {
      const uint64_t row = stream.ids[index] - range.first_row;
      count += (~row & (row - rows)) >> 63;  // row < rows, in a form that baseline x86-64 vectorizes
    }
    range.shard->lookups.fetch_add(count, std::memory_order_relaxed);
  }
}

PoolTask task_for(const Slot& slot) {
  const Shard& shard = *slot.ranges.front().shard;
  PoolTask task{};
  task.type = shard.type;
  task.dim = shard.dim;
  task.mean = slot.pooling == Pooling::mean;
  return task;
}

}  // namespace

struct Lookup::Chunk {
  const Slot& slot;
  RowCache* cache;
  const int64_t* ids;
  size_t id_count;
  PoolTask task;
};

Lookup::Lookup(const std::vector<Slot>& slots, const std::vector<const Bags*>& requests,
               const std::vector<Output>& outputs) {
  for (const Slot& slot : slots) {
    const Output& output = outputs.at(slot.output);
    size_t row = 0;
    for (const Bags* bags : requests) {
      const Bags::Stream& stream = bags->streams.at(slot.stream);
      const size_t rows = slot.pooling == Pooling::none ? stream.id_count : bags->samples;
      if ((slot.weighted && stream.id_count && !stream.weights) || stream.bags > bags->samples ||
          row + rows > output.rows || slot.column + slot.ranges.front().shard->dim > output.columns)
        throw std::invalid_argument("the bags or the output do not fit the slot");
      run_stream(slot, *bags, output.data + row * output.columns + slot.column, output.columns);
      row += rows;
    }
  }
  fetch_.start();
}

void Lookup::run_stream(const Slot& slot, const Bags& bags, float* out, size_t out_stride) {
  const Bags::Stream& stream = bags.streams[slot.stream];
  const int64_t* offsets = bags.offsets.data() + stream.first_offset;
  const bool pooled = slot.pooling != Pooling::none;
  const size_t total = pooled ? stream.bags : stream.id_count;
  Chunk chunk{slot, cache_of(slot), nullptr, 0, task_for(slot)};
  chunk.task.out_stride = out_stride;

  for (size_t first = 0, end; first < total; first = end) {
    end = std::min(total, first + kChunkIds);
    if (pooled) {  // Whole bags, and at least one.
      const int64_t limit = offsets[first] + kChunkIds;
      end = std::upper_bound(offsets + first + 2, offsets + end + 1, limit) - offsets - 1;
    }
    const size_t first_id = pooled ? offsets[first] : first;
    chunk.ids = stream.ids + first_id;
    chunk.id_count = (pooled ? offsets[end] : end) - first_id;
    chunk.task.bags = end - first;
    chunk.task.offsets = pooled ? offsets + first : one_id_bags.data();
    chunk.task.weights = slot.weighted ? stream.weights + first_id : nullptr;
    chunk.task.out = out + first * out_stride;
    run_chunk(chunk);
  }
  count_lookups(slot, stream);
}

void Lookup::run_chunk(const Chunk& chunk) {
  const size_t wants = fetch_.wants.size(), bags = waiting_.size();
  const size_t terms = term_offsets_.size(), held_bytes = held_rows_.size();
  if (attempt(chunk, false)) return;

  // A writer overtook this chunk, or two keys shared a tag.
  fetch_.wants.resize(wants);
  waiting_.resize(bags);
  term_offsets_.resize(terms);
  term_weights_.resize(terms);
  held_rows_.resize(held_bytes);
  RowCache::Lock lock(*chunk.cache);
  attempt(chunk, true);
}

bool Lookup::attempt(const Chunk& chunk, bool locked) {
  Scratch& space = scratch;
  const size_t count = chunk.id_count;
  if (space.rows.size() < count) {
    space.rows.resize(count);
    space.keys.resize(count);
  }
  const uint8_t** rows = space.rows.data();
  uint64_t* keys = space.keys.data();
  const RowCache* cache = chunk.cache;
  const size_t row_bytes = chunk.slot.ranges.front().shard->row_bytes;

  for (size_t index = 0; index < count; ++index) {
    const uint64_t id = chunk.ids[index];
    const Slot::Range& range = range_of(chunk.slot, id);
    const Shard& shard = *range.shard;
    const uint64_t row = id - range.first_row;
    rows[index] = nullptr;
    keys[index] = 0;
    if (row >= shard.rows) continue;
    if (shard.resident) {
      rows[index] = shard.resident + row * row_bytes;
      prefetch_bytes(rows[index], row_bytes);
    } else {
      keys[index] = shard.first_key + row;
      cache->prefetch(keys[index]);
    }
  }

  const uint64_t mark = cache ? cache->mark() : 0;
  bool missed = false;
  for (size_t index = 0; cache && index < count; ++index) {
    if (!keys[index]) continue;
    const uint8_t* row = cache->find(keys[index]);
    if (!row || (locked && !RowCache::holds(row, keys[index]))) {
      missed = true;
      continue;
    }
    rows[index] = row;
    prefetch_bytes(row - RowCache::kEntryHeaderBytes, row_bytes + RowCache::kEntryHeaderBytes);
  }

  PoolTask task = chunk.task;
  task.rows = rows;
  pool(task);
  if (!cache) return true;
  if (missed) set_aside(chunk);

  bool right_rows = true;
  for (size_t index = 0; index < count; ++index) {
    if (keys[index] && rows[index]) right_rows &= RowCache::holds(rows[index], keys[index]);
  }
  return right_rows && cache->intact_since(mark);
}

void Lookup::set_aside(const Chunk& chunk) {
  const uint8_t* const* rows = scratch.rows.data();
  const uint64_t* keys = scratch.keys.data();
  const PoolTask& task = chunk.task;
  const size_t row_bytes = chunk.slot.ranges.front().shard->row_bytes;

  for (size_t bag = 0; bag < task.bags; ++bag) {
    const size_t first = task.offsets[bag] - task.offsets[0];
    const size_t end = task.offsets[bag + 1] - task.offsets[0];
    size_t present = first;
    while (present < end && (rows[present] || !keys[present])) ++present;
    if (present == end) continue;

    waiting_.push_back({&chunk.slot, task.out + bag * task.out_stride, term_offsets_.size(), end - first});
    for (size_t index = first; index < end; ++index) {
      if (!rows[index] && keys[index]) {
        // By key, not by id: the caller's ids are read once, in case another thread changes them.
        for (const Slot::Range& range : chunk.slot.ranges) {
          Shard* shard = range.shard.get();
          if (!shard->cache || keys[index] - shard->first_key >= shard->rows) continue;
          fetch_.wants.push_back({keys[index], shard, 0, term_offsets_.size()});
          break;
        }
      }
      term_offsets_.push_back(rows[index] ? held_rows_.size() : kNotHeld);
      term_weights_.push_back(task.weights ? task.weights[index] : 1.0f);
      if (rows[index]) held_rows_.insert(held_rows_.end(), rows[index], rows[index] + row_bytes);
    }
  }
}

void Lookup::finish(std::chrono::milliseconds patience) {
  if (waiting_.empty()) return;
  fetch_.finish(patience, false);

  std::vector<const uint8_t*> rows(term_offsets_.size());
  for (size_t term = 0; term < rows.size(); ++term) {
    if (term_offsets_[term] != kNotHeld) rows[term] = held_rows_.data() + term_offsets_[term];
  }
  for (const Fetch::Want& want : fetch_.wants) {
    rows[want.ticket] = want.row;
    want.shard->misses.fetch_add(1, std::memory_order_relaxed);
  }
  for (const WaitingBag& bag : waiting_) {
    const int64_t offsets[] = {0, static_cast<int64_t>(bag.terms)};
    PoolTask task = task_for(*bag.slot);
    task.bags = 1;
    task.offsets = offsets;
    task.rows = rows.data() + bag.first_term;
    task.weights = bag.slot->weighted ? term_weights_.data() + bag.first_term : nullptr;
    task.out = bag.out;
    pool(task);
  }
  waiting_.clear();
}

}  // namespace coldrow
