// Lookups, updates, warm-ups, scans and reads at once on caches that are full. Every answer is checked.
// Arguments: a folder, a seed, and the least seconds of a round. sanitizers.py builds and runs it.
#include <functional>
#include <utility>

#include "stress_tables.h"

#ifndef BATCHES_A_ROUND
#define BATCHES_A_ROUND 300
#endif

namespace {

constexpr std::chrono::milliseconds kPatience(120'000);
constexpr int64_t kBatches = BATCHES_A_ROUND;
constexpr size_t kChangesATable = 6;
constexpr uint64_t kLargeCacheBytes = 24 << 20;  // It has three partitions.
constexpr size_t kFillerRowBytes = 2000;

struct Totals {
  std::atomic<uint64_t> batches{0}, ids{0}, reads{0}, evictions{0}, updates{0}, warm_ups{0}, scans{0}, failed_reads{0};
  std::atomic<uint64_t> evictions_among_partitions{0};
} totals;

class Round {
 public:
  Round(const std::string& folder, uint64_t seed, uint64_t cache_bytes, bool aio)
      : random_(seed),
        mapping_(RowCache::mapping_bytes(cache_bytes) / sizeof(Line) + 1),
        changes_memory_(ChangeIndex::bytes_for(kBatches * kChangesATable * tables_.size()) / sizeof(Line) + 1) {
    cache_ = std::make_shared<RowCache>(mapping_[0].bytes, cache_bytes, 32);
    changes_ = std::make_shared<ChangeIndex>(changes_memory_[0].bytes, changes_memory_.size() * sizeof(Line));
    for (unsigned depth : {3, 64}) readers_.push_back(std::make_shared<Reader>(aio, depth));
    for (Table& table : tables_) {
      stored_.push_back(store(table, folder, random_));
      runs_.push_back(store_runs(table, stored_.back(), folder, random_));
      Stored& overlay = overlays_.emplace_back();
      overlay.rows = uint64_t{1} << 36;
      overlay.id = {uint8_t(table.number), 255};
      overlay.file = std::make_unique<File>(folder, encoded_bytes(table.type, table.dim), random_());
      for (int64_t batch = 1; batch <= kBatches; ++batch) {
        for (size_t count = random_() % kChangesATable; count; --count)
          table.history[table.id_of(draw_place(table, random_))][batch] = random_() % 5 ? batch : kDeleted;
      }
    }
    cut_.rows = 100'000;
    cut_.id = {255};
    cut_.file = std::make_unique<File>(folder, encoded_bytes(tables_[0].type, tables_[0].dim), 0);
    slots_ = open_slots();
    filler_key_ = cache_->keys_for({254}, 1 << 30);
    has_partitions_ = RowCache::partitions_for(cache_bytes) > 1;
    for (uint64_t rows = 0; has_partitions_ && rows < cache_bytes / kFillerRowBytes; rows += kFillerRows) fill(random_);
  }

  bool uses_aio() const { return readers_[0]->uses_aio(); }

  // It ends with the last update, which waits for lookups, so a slow machine does no less.
  void run(double seconds) {
    std::vector<std::thread> threads;
    const auto repeat = [&](int rest_us, std::function<void(Random&)> step) {
      threads.emplace_back([=, seed = random_()] {
        for (Random random(seed); !done_.load(std::memory_order_relaxed);) {
          step(random);
          if (rest_us) std::this_thread::sleep_for(std::chrono::microseconds(rest_us));
        }
      });
    };
    for (int count = 0; count < 4; ++count) repeat(0, [this](Random& random) { look_up(slots_, random); });
    repeat(1000, [this](Random& random) { look_up(open_slots(), random); });  // As a swap does.
    repeat(500, [this](Random& random) { warm(random); });
    repeat(500, [this](Random& random) { scan(random); });
    repeat(5000, [this](Random& random) { fail_to_read(random); });
    for (int count = 0; count < 2 * has_partitions_; ++count) repeat(100, [this](Random& random) { fill(random); });
    for (int64_t batch = 1; batch <= kBatches; ++batch) {
      const uint64_t seen = totals.batches.load(std::memory_order_relaxed);
      update(batch);
      do std::this_thread::sleep_for(std::chrono::duration<double>(seconds / kBatches));
      while (totals.batches.load(std::memory_order_relaxed) == seen);
    }
    done_ = true;
    for (std::thread& thread : threads) thread.join();
    totals.evictions += cache_->stats().evictions;
    if (has_partitions_) totals.evictions_among_partitions += cache_->stats().evictions;
  }

 private:
  static constexpr size_t kFillerRows = 64;
  struct alignas(64) Line {
    uint8_t bytes[64];
  };

  // Relaxed, as any other order would give the threads a synchronization that the product lacks.
  static void count(std::atomic<uint64_t>& total, uint64_t more = 1) { total.fetch_add(more, std::memory_order_relaxed); }

  Slot::Range open(const Table& table, const Stored& stored) const {
    auto shard = std::make_shared<Shard>(table.type, table.dim, stored.rows, stored.index, stored.has_tails);
    if (stored.file) {
      shard->file = stored.file->opened;
      shard->cache = cache_;
      shard->reader = readers_[(stored.id[0] + stored.id[1]) % readers_.size()];
      shard->first_key = cache_->keys_for(stored.id, stored.rows);
    } else {
      shard->resident = stored.resident.data();
    }
    if (stored.packed) {
      shard->packed = stored.packed->opened;
      shard->layout = {stored.words.data(), stored.before.data(), stored.places.data(), stored.places.size()};
    }
    return {stored.first, shard};
  }

  std::vector<Slot> open_slots() const {
    std::vector<Slot> slots;
    for (const Table& table : tables_) {
      const size_t number = table.number;
      Slot slot{number, Pooling(number % 3), number == 0 || number == 4, number, 0, {}, {}};
      for (const Stored& stored : stored_[number]) slot.ranges.push_back(open(table, stored));
      const auto index = std::make_shared<RunIndex>(table.is_virtual);
      slot.layers.push_back({index, 0, {}});
      uint64_t first_row = 0;
      for (const Run& run : runs_[number]) {
        index->add(run.shard_first_key, run.written.open(), run.deleted.open(), 0);
        slot.layers[0].ranges.push_back({std::exchange(first_row, first_row + run.rows.rows), open(table, run.rows).shard});
      }
      slot.layers.push_back({changes_, table.number, {open(table, overlays_[number])}});
      slots.push_back(std::move(slot));
    }
    return slots;
  }

  void update(int64_t batch) {
    for (const Table& table : tables_) {
      std::vector<int64_t> ids, rows;
      std::vector<Bytes> records;
      for (const auto& [id, versions] : table.history) {
        const auto version = versions.find(batch);
        if (version == versions.end()) continue;
        ids.push_back(id);
        rows.push_back(version->second == kDeleted ? kNoRow : records.size());
        if (version->second != kDeleted) records.push_back(table.record(id, batch, false));
      }
      const int64_t first_row = overlays_[table.number].file->append(records);
      for (int64_t& row : rows) row += row == kNoRow ? 0 : first_row;
      changes_->add(table.number, ids.data(), rows.data(), ids.size(), batch);
    }
    changes_->publish(batch);
    count(totals.updates);
  }

  void look_up(const std::vector<Slot>& slots, Random& random) const {
    struct Stream {
      std::vector<size_t> places;
      std::vector<int64_t> ids;
      std::vector<float> weights, out;
    };
    std::vector<Stream> streams(slots.size());
    std::vector<Output> outputs;
    Bags bags;
    bags.samples = random() % 6;
    for (const Table& table : tables_) {
      Stream& stream = streams[table.number];
      const size_t first_offset = bags.offsets.size();
      bags.offsets.push_back(0);
      for (size_t bag = 0; bag < bags.samples; ++bag) {
        for (size_t length = random() % 1000 || table.dim > 200 ? random() % 5 : 2500; length; --length) {
          stream.places.push_back(draw_place(table, random));
          stream.ids.push_back(table.id_of(stream.places.back()));
          stream.weights.push_back(slots[table.number].weighted ? random() % 4 : 1);
        }
        bags.offsets.push_back(stream.ids.size());
      }
      bags.streams.push_back({stream.ids.data(), stream.weights.data(), stream.ids.size(), bags.samples, first_offset});
      const size_t rows = slots[table.number].pooling == Pooling::none ? stream.ids.size() : bags.samples;
      stream.out.assign(rows * table.dim, -1);
      outputs.push_back({stream.out.data(), rows, table.dim});
    }

    const int64_t sequence = std::max<int64_t>(0, changes_->sequence() - int64_t(random() % 2 * (random() % 9)));
    Lookup lookup(slots, {&bags}, outputs, sequence);
    if (random() % 20 == 0) return;  // Its reads are still in flight.
    lookup.finish(kPatience);

    for (const Table& table : tables_) {
      const Stream& stream = streams[table.number];
      const Pooling pooling = slots[table.number].pooling;
      const int64_t* offsets = &bags.offsets[bags.streams[table.number].first_offset];
      std::vector<float> right(stream.out.size());
      for (size_t row = 0; row < outputs[table.number].rows; ++row) {
        const size_t first = pooling == Pooling::none ? row : offsets[row];
        const size_t end = pooling == Pooling::none ? row + 1 : offsets[row + 1];
        float* sums = &right[row * table.dim];
        for (size_t term = first; term < end; ++term) {
          const int64_t version = table.version_of(stream.places[term], sequence);
          const uint64_t codes = version == kDeleted ? 0 : table.codes_of(stream.ids[term], version);
          for (size_t c = 0; c < table.dim; ++c) sums[c] += stream.weights[term] * Table::value(codes, c);
        }
        for (size_t c = 0; pooling == Pooling::mean && end > first && c < table.dim; ++c) sums[c] *= 1.0f / (end - first);
      }
      CHECK(stream.out == right);
      count(totals.ids, stream.ids.size());
    }
    count(totals.reads, lookup.fetch().reads());
    count(totals.batches);
  }

  // The tables are too small to turn the rings of a cache with partitions. Other rows do, and no answer may have them.
  void fill(Random& random) const {
    static const Bytes junk(kFillerRowBytes, 0x7b);
    std::vector<RowCache::Row> rows(kFillerRows);
    for (RowCache::Row& row : rows) row = {filler_key_ + random() % (1 << 30), junk.data(), kFillerRowBytes, 0};
    cache_->insert(rows.data(), rows.size(), random() % 4);
  }

  void warm(Random& random) const {
    const Table& table = tables_[random() % tables_.size()];
    const Slot::Range& range = slots_[table.number].ranges[random() % table.kinds.size()];
    Shard& shard = *range.shard;
    Fetch fetch;
    for (size_t left = shard.cache ? random() % 60 : 0; left; --left) {
      const int64_t id = table.id_of(draw_place(table, random));
      const uint64_t row = shard.index ? shard.index->find(hash_of(id)) : id - range.first;
      if (row < shard.rows) fetch.wants.push_back({&shard, row, id, uint32_t(random() % 256), 0});
    }
    fetch.start();
    fetch.finish(kPatience, true);
    count(totals.warm_ups);
  }

  void scan(Random& random) const {
    const Slot& slot = slots_[random() % slots_.size()];
    const Shard& shard = *slot.ranges[random() % slot.ranges.size()].shard;
    if (!shard.cache) return;
    const std::vector<RowCache::KeyRange> files{{shard.first_key, shard.rows}};
    const std::vector<RowCache::HotRows> found = cache_->hot_rows(files);
    for (const RowCache::HotRow hot : found[0])
      CHECK(uint64_t(shard.index ? shard.index->find(hash_of(hot.row)) : hot.row) < shard.rows);
    if (random() % 8 == 0) cache_->demote(files);
    const RowCache::Stats stats = cache_->stats();
    CHECK(stats.used_bytes <= stats.size_bytes && stats.row_bytes <= stats.used_bytes);
    count(totals.scans);
  }

  void fail_to_read(Random& random) const {
    const std::shared_ptr<Shard> shard = open(tables_[0], cut_).shard;
    Fetch fetch;
    for (int left = 20; left; --left) fetch.wants.push_back({shard.get(), random() % cut_.rows, 0, 0, 0});
    fetch.start();
    try {
      fetch.finish(kPatience, false);
      CHECK(!"an empty file was read");
    } catch (const ReadError&) {
      count(totals.failed_reads);
    }
  }

  std::vector<Table> tables_{
      {0, RowType::int8, 43, 3000, false, {Kind::ssd, Kind::resident, Kind::laid_out}},
      {1, RowType::int4, 26, 3000, true, {Kind::ssd, Kind::ssd, Kind::resident}},
      {2, RowType::fp16, 25, 2000, true, {Kind::ssd}},
      {3, RowType::fp32, 1100, 40, false, {Kind::ssd}},  // A row takes two pages.
      {4, RowType::int2, 156, 2000, false, {Kind::laid_out}},
      {5, RowType::int8, 16, 500, true, {Kind::resident}},
  };
  Random random_;
  std::vector<Line> mapping_, changes_memory_;
  std::shared_ptr<RowCache> cache_;
  std::shared_ptr<ChangeIndex> changes_;
  std::vector<std::shared_ptr<Reader>> readers_;
  std::vector<std::vector<Stored>> stored_;
  std::vector<std::vector<Run>> runs_;
  std::vector<Stored> overlays_;
  uint64_t filler_key_;
  bool has_partitions_;
  Stored cut_;
  std::vector<Slot> slots_;
  std::atomic<bool> done_{false};
};

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 4);
  const std::vector<std::string> sets = instruction_sets();
  uint64_t rounds = 0, with_aio = 0;
  for (const uint64_t cache_bytes : std::vector<uint64_t>{0, 1500, 12'000, 60'000, 400'000, kLargeCacheBytes}) {
    for (const bool aio : {true, false}) {
      use_instruction_set(sets[rounds % sets.size()]);
      Round round(arguments[1], std::stoull(arguments[2]) << 8 | rounds++, cache_bytes, aio);
      round.run(std::stod(arguments[3]));
      with_aio += round.uses_aio();
    }
  }
  CHECK(totals.ids && totals.reads && totals.evictions && totals.warm_ups && totals.scans && totals.failed_reads);
  CHECK(totals.evictions_among_partitions);
  std::printf("%lu rounds (%lu with AIO), %lu ids checked, %lu reads, %lu evictions (%lu with partitions), "
              "%lu update batches, %lu warm-ups, %lu scans, %lu failed reads\n",
              rounds, with_aio, totals.ids.load(), totals.reads.load(), totals.evictions.load(),
              totals.evictions_among_partitions.load(), totals.updates.load(), totals.warm_ups.load(), totals.scans.load(),
              totals.failed_reads.load());
}
