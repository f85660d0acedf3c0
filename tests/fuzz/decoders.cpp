// The C++ that decodes stored bytes, on valid and damaged ones. Valid bytes must give the right answer, and damaged
// ones an answer within bounds or an exception. Every array has its exact size, so the sanitizers see a read past it.
// Arguments: a target, a seed, the first input's number, and the number of inputs. decoders.py builds and runs it.
#include <signal.h>
#include <sys/time.h>

#include "records.h"
#include "stress_tables.h"

namespace {

enum Outcome { kRight, kDamaged, kRefused };
constexpr int kMostCpuSeconds = 5, kInputsATimer = 1000;
constexpr uint64_t kEdges[] = {0,      1,      2,          3,          63,         64,         255,        0x7fff,
                               0x8000, 0xffff, 0x7fffffff, 0x80000000, 0xffffffff, INT64_MAX, 1ull << 63, UINT64_MAX};

// It has one word of state, so that each input can have a seed of its own.
struct Pick {
  uint64_t state;
  bool is_damaged = false;  // Only then may an input be refused.

  uint64_t operator()() { return hash_of(state += 0x9e3779b97f4a7c15ull); }
  uint64_t operator()(uint64_t end) { return (*this)() % end; }
  uint64_t near(uint64_t old) {
    switch ((*this)(6)) {
      case 0: return kEdges[(*this)(std::size(kEdges))];
      case 1: return old + 1;
      case 2: return old - 1;
      case 3: return old ^ uint64_t{1} << (*this)(64);
      case 4: return (*this)(13);
      default: return (*this)();
    }
  }
  // Changes a few numbers of 1 to 8 bytes, or now and then all bytes.
  template <class T>
  void damage(std::vector<T>& array) {
    is_damaged = true;
    auto* bytes = reinterpret_cast<uint8_t*>(array.data());
    const size_t size = array.size() * sizeof(T);
    if ((*this)(16) == 0) return void(std::generate_n(bytes, size, [&] { return (*this)(); }));
    for (size_t left = 1 + (*this)(3); left; --left) {
      const size_t width = size_t{1} << (*this)(4);
      if (size < width) continue;
      uint8_t* place = bytes + width * (*this)(size / width);
      uint64_t number = 0;
      std::memcpy(&number, place, width);
      number = near(number);
      std::memcpy(place, &number, width);
    }
  }
};

template <class T>
std::vector<T> exact(const std::vector<T>& array) {
  return {array.begin(), array.end()};
}

// Sorted, and dense, clustered or spread over all 64 bits.
std::vector<uint64_t> some_keys(Pick& pick, size_t most) {
  const uint64_t span = UINT64_MAX >> pick(62), first = pick(3) ? pick(UINT64_MAX - span | 1) : UINT64_MAX - span;
  std::vector<uint64_t> keys(pick(most + 1));
  for (uint64_t& key : keys) key = first + (pick(8) ? pick(span) >> pick(2) * pick(20) : span);
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

// Damage stays within what a manifest allows: any bytes, any first key, and any shape that fits the file's size.
void damage(Pick& pick, StoredKeys& set) {
  if (pick(4)) pick.damage(set.data);
  else set.first = pick.near(set.first);
  if (pick(8) || !set.count) return;
  set.shift = pick(58), set.groups = 1 + pick(4), set.count = 1 + pick(20);
  set.data.resize(KeySet::bytes_for(set.shift, set.groups, set.count), pick());
  set.data = exact(set.data);
}

Outcome key_sets(Pick& pick) {
  std::vector<uint64_t> keys = some_keys(pick, pick(50) ? 24 : 600);
  if (keys.size() > 1 && pick(20) == 0) {
    const size_t place = 1 + pick(keys.size() - 1);
    const StoredKeys shape(keys);
    keys[place] = keys[pick(place)] - pick(2);
    pick.is_damaged = true;
    Bytes data(shape.data.size());
    KeySet::write(data.data(), keys.data(), shape.shift, shape.groups, keys.size());
    CHECK(!"keys out of order were written");
  }
  StoredKeys stored(keys);
  const bool is_damaged = pick(4);
  if (is_damaged) damage(pick, stored);
  const KeySet set = stored.open();

  for (int left = 12; left; --left) {
    const uint64_t known = keys.empty() ? 0 : keys[pick(keys.size())], key = pick(2) ? known : pick.near(known);
    const size_t rank = set.rank(key), right = std::lower_bound(keys.begin(), keys.end(), key) - keys.begin();
    const int64_t position = set.find(key);
    CHECK(rank <= set.count && position >= kNoRow && position < int64_t(set.count));
    CHECK(is_damaged || (rank == right && position == (right < keys.size() && keys[right] == key ? int64_t(right) : kNoRow)));
  }
  std::vector<int64_t> positions(set.count ? pick(8) : 0);
  for (int64_t& position : positions) position = pick(set.count);
  std::sort(positions.begin(), positions.end());
  std::vector<uint64_t> found(positions.size());
  set.keys_at(positions.data(), positions.size(), found.data());
  for (size_t index = 0; index < found.size(); ++index) CHECK(is_damaged || found[index] == keys[positions[index]]);
  return is_damaged ? kDamaged : kRight;
}

// Runs over the ids below kIds, on up to three shards, and for each id what they must give.
struct SomeRuns {
  static constexpr int64_t kIds = 40;
  std::vector<StoredKeys> sets;
  std::shared_ptr<RunIndex> index;
  std::vector<size_t> sizes;
  int64_t rows = 0, row_of[kIds], stale_from[kIds];

  SomeRuns(Pick& pick, bool is_virtual, bool is_damaged) : index(std::make_shared<RunIndex>(is_virtual)) {
    std::fill_n(row_of, kIds, Changes::kUnchanged);
    std::fill_n(stale_from, kIds, INT64_MAX);
    const uint64_t shards = 1 + pick(3), step = (is_virtual ? UINT64_MAX : kIds) / shards + 1 - (shards == 1);
    sets.reserve(2 * 2 * shards);
    for (uint64_t shard = 0; shard < shards; ++shard) {
      for (size_t left = pick(3); left; --left) {
        const int64_t sequence = pick(5) ? pick(4) : INT64_MAX;
        for (const bool is_written : {false, true}) {
          std::vector<std::pair<uint64_t, int64_t>> chosen;
          for (uint64_t id = 0, bits = pick() & pick() & -pick(4); id < kIds; ++id) {
            const uint64_t key = is_virtual ? hash_of(id) : id;
            if (bits >> id & 1 && key / step == shard) chosen.emplace_back(key, id);
          }
          std::sort(chosen.begin(), chosen.end());
          std::vector<uint64_t> keys(chosen.size());
          for (size_t place = 0; place < keys.size(); ++place) {
            const int64_t id = chosen[place].second;
            keys[place] = chosen[place].first;
            row_of[id] = is_written ? rows + int64_t(place) : kNoRow;
            stale_from[id] = std::min(stale_from[id], sequence);
          }
          sets.emplace_back(keys);
          if (is_damaged && pick(2)) damage(pick, sets.back());
        }
        index->add(shard * step, sets.back().open(), sets.end()[-2].open(), sequence);
        rows += sizes.emplace_back(sets.back().count);
      }
    }
  }
};

std::vector<int64_t> some_ids(Pick& pick, size_t count) {
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = pick(8) ? pick(SomeRuns::kIds) : pick.near(SomeRuns::kIds);
  return ids;
}

Outcome run_indexes(Pick& pick) {
  const bool is_damaged = pick(4);
  const SomeRuns runs(pick, pick(2), is_damaged);
  const std::vector<int64_t> ids = some_ids(pick, pick(100) ? pick(12) : 300);
  const int64_t sequence = pick(4);
  std::vector<int64_t> rows(ids.size(), Changes::kUnchanged);
  runs.index->find(0, ids.data(), ids.size(), sequence, rows.data());
  bool is_stale = false;
  for (size_t index = 0; index < ids.size(); ++index) {
    const bool is_known = uint64_t(ids[index]) < SomeRuns::kIds;
    CHECK(rows[index] >= Changes::kUnchanged && rows[index] < runs.rows);
    CHECK(is_damaged || rows[index] == (is_known ? runs.row_of[ids[index]] : Changes::kUnchanged));
    is_stale |= is_known && runs.stale_from[ids[index]] <= sequence;
  }
  CHECK(runs.index->makes_stale(0, ids.data(), ids.size(), sequence) == is_stale || is_damaged);
  return is_damaged ? kDamaged : kRight;
}

void add_index(Pick& pick, Stored& shard, std::vector<int64_t>& ids, bool is_damaged) {
  std::sort(ids.begin(), ids.end(), [](int64_t a, int64_t b) { return hash_of(a) < hash_of(b); });
  shard.rows = ids.size();
  shard.add_index(ids, 45 + pick(4));
  if (!is_damaged) return;
  switch (pick(5)) {
    case 0: return pick.damage(shard.twins);
    case 1: return pick.damage(shard.prints);
    case 2: return void((shard.index->first_hash = pick.near(shard.index->first_hash), shard.index->shift = pick(49)));
    default: return pick.damage(shard.starts);
  }
}

// The inverse of `hash_of`, for ids whose hashes are close enough to be twins.
uint64_t id_with(uint64_t hash) {
  hash = (hash ^ hash >> 31 ^ hash >> 62) * 0x319642b2d24d8ec3ull;
  hash = (hash ^ hash >> 27 ^ hash >> 54) * 0x96de1b173f119089ull;
  return hash ^ hash >> 30 ^ hash >> 60;
}

Outcome id_indexes(Pick& pick) {
  const std::vector<uint64_t> hashes = some_keys(pick, 24);
  if (hashes.empty()) return id_indexes(pick);
  std::vector<int64_t> ids(hashes.size());
  std::transform(hashes.begin(), hashes.end(), ids.begin(), id_with);
  const bool is_damaged = pick(4);
  Stored shard;
  add_index(pick, shard, ids, is_damaged);
  for (int left = 12; left; --left) {
    const size_t row = pick(ids.size());
    const int64_t found = shard.index->find(hashes[row]), other = shard.index->find(pick.near(hashes[row]));
    CHECK(is_damaged || found == int64_t(row));
    CHECK(std::min(found, other) >= kNoRow && std::max(found, other) < int64_t(ids.size()));
  }
  return is_damaged ? kDamaged : kRight;
}

Outcome layouts(Pick& pick) {
  const size_t rows = 1 + pick(200);
  std::vector<uint64_t> words((rows + 63) / 64);
  std::vector<uint32_t> before(words.size());
  size_t copies = 0;
  for (size_t word = 0; word < words.size(); ++word) {
    before[word] = copies;
    copies += __builtin_popcountll(words[word] = pick() & pick());
  }
  std::vector<uint32_t> places(copies);
  std::iota(places.rbegin(), places.rend(), 0);
  const size_t way = pick(4);
  if (way == 1) pick.damage(words);
  if (way == 2) pick.damage(before);
  if (way == 3) pick.damage(places);
  const LayoutIndex layout{words.data(), before.data(), places.data(), copies};
  for (size_t row = 0, rank = 0; row < rows; ++row) {
    const int64_t place = layout.find(row);
    CHECK(place >= kNoRow && place < int64_t(copies));
    CHECK(way || place == (words[row / 64] >> row % 64 & 1 ? int64_t(copies - ++rank) : kNoRow));
  }
  return way ? kDamaged : kRight;
}

// The length that keeps the rule, of a section whose source has so many values.
int64_t some_length(Pick& pick, const SectionRule& rule, int64_t values) {
  switch (rule.kind) {
    case SectionRule::any: return rule.words * pick(5);
    case SectionRule::fixed: return rule.words;
    case SectionRule::paired: return rule.words * values;
    case SectionRule::id_vectors: return pick(4) ? rule.words * values : 0;
    default: return pick(4) && values ? rule.words : 0;
  }
}

Outcome records(Pick& pick) {
  const size_t sections = 1 + pick(6), count = pick(4);
  std::vector<SectionRule> rules(sections);
  std::vector<int64_t> lengths(sections * count), states(count), sizes(count, header_words(sections));
  for (size_t section = 0; section < sections; ++section) {
    const auto kind = SectionRule::Kind(section ? pick(5) : 0);
    rules[section] = {kind, uint32_t(1 + pick(kind == SectionRule::any ? 2 : 4)), 0};
    for (size_t index = 0; index < count; ++index)
      sizes[index] += lengths[section * count + index] = some_length(pick, rules[section], lengths[index] / rules[0].words);
  }
  std::vector<uint32_t> flat(std::accumulate(lengths.begin(), lengths.end(), size_t{0}));
  std::generate(flat.begin(), flat.end(), [&] { return pick(); });
  std::generate(states.begin(), states.end(), [&] { return pick(3); });

  const size_t way = count ? pick(8) : 0;  // 1 and 2 damage what is written, and from 3 on what is read.
  pick.is_damaged = way;
  if (way == 1) pick.damage(lengths);
  std::vector<std::vector<uint32_t>> memory(count);
  std::vector<RecordView> views(count);
  for (size_t index = 0; index < count; ++index) {
    memory[index].resize(way == 2 ? 1 + pick(sizes[index]) : sizes[index] + pick(2) * pick(6));
    views[index] = {memory[index].data(), memory[index].size()};
  }
  join_records(views, sections, states.data(), lengths.data(), flat.data(), flat.size());
  if (way > 2) pick.damage(memory[pick(count)]);

  std::vector<int64_t> read_lengths(lengths.size()), read_states(count);
  std::vector<uint32_t> read(measure_records(views, rules, read_states.data(), read_lengths.data()));
  split_records(views, sections, read_lengths.data(), read.data());
  CHECK(way || (read == flat && read_lengths == lengths && read_states == states));
  return way ? kDamaged : kRight;
}

// Short bags of few ids, so that many are equal or nearly so. A vector must belong to the very bag that asks for it.
Outcome stored_vectors(Pick& pick) {
  struct Item {
    uint32_t embedding;
    std::vector<int64_t> ids;
    std::vector<float> weights, vector;

    StoredVectors::Bag bag() const { return {ids.data(), weights.empty() ? nullptr : weights.data(), ids.size()}; }
    bool has_bag_of(const Item& other) const {
      return embedding == other.embedding && ids == other.ids && weights.size() == other.weights.size() &&
             (weights.empty() || !std::memcmp(weights.data(), other.weights.data(), sizeof(float) * weights.size()));
    }
  };
  std::vector<Item> items(1 + pick(4));
  StoredVectors vectors(0);
  for (Item& item : items) {
    const size_t size = pick(4);
    item = {uint32_t(pick(2)), std::vector<int64_t>(size), std::vector<float>(size * pick(2)), std::vector<float>(1 + pick(3))};
    std::generate(item.ids.begin(), item.ids.end(), [&] { return pick(2); });
    vectors.add(item.embedding, item.bag(), item.vector.data(), item.vector.size());
  }
  Item asked = items[0];
  const size_t way = pick(4), dim = 1 + pick(3);
  if (way == 1) pick.damage(asked.ids);
  if (way == 2) pick.damage(asked.weights);
  if (way == 3) asked.ids = exact(some_ids(pick, pick(4))), asked.weights = std::vector<float>(asked.ids.size() * pick(2));
  const float* found = vectors.find(asked.embedding, asked.bag(), dim);
  const auto is_its = [&](const Item& item) {
    return item.vector.data() == found && item.vector.size() >= dim && item.has_bag_of(asked);
  };
  CHECK(!found || std::any_of(items.begin(), items.end(), is_its));
  CHECK(way || !found == (asked.ids.empty() || items[0].vector.size() < dim));
  return way ? kDamaged : kRight;
}

// A whole lookup in DRAM, of any row type and width, through shards, their indexes and runs.
Outcome slots(Pick& pick) {
  static const std::vector<std::string> sets = instruction_sets();
  use_instruction_set(sets[pick(sets.size())]);
  const bool is_virtual = pick(2), is_damaged = pick(4);
  const RowType type = RowType(pick(5));
  const size_t step = type == RowType::int4 ? 2 : type == RowType::int2 ? 4 : 1;
  const Table table{0, type, step * (1 + pick(pick(16) ? 5 : 70)), 0, is_virtual, {}};
  Slot slot{0, Pooling(pick(3)), bool(pick(2)), 0, pick(3), {}, {}};

  std::vector<Stored> files(8);
  size_t used = 0;
  const auto open = [&](const std::vector<int64_t>& ids, int64_t version) {
    Stored& file = files[used++];
    const size_t bytes = encoded_bytes(type, table.dim) + is_virtual * Shard::kTailBytes;
    file.resident.resize(ids.size() * bytes + ids.empty());  // A shard without memory would be on SSD.
    for (size_t row = 0; row < ids.size(); ++row)
      std::copy_n(table.record(ids[row], version, is_virtual).data(), bytes, &file.resident[row * bytes]);
    if (is_damaged && pick(2)) pick.damage(file.resident);
    auto shard = std::make_shared<Shard>(type, table.dim, ids.size(), file.index, is_virtual);
    shard->resident = file.resident.data();
    return shard;
  };
  const int64_t rows = 2 + pick(6), cut = pick(2) ? rows : 1 + pick(rows - 1);
  std::vector<int64_t> all(rows);
  std::iota(all.begin(), all.end(), 0);
  if (is_virtual) std::sort(all.begin(), all.end(), [](int64_t a, int64_t b) { return hash_of(a) < hash_of(b); });
  for (int64_t first = 0; first < rows; first += first ? rows : cut) {
    std::vector<int64_t> ids(all.begin() + first, first ? all.end() : all.begin() + cut);
    if (is_virtual) add_index(pick, files[used], ids, is_damaged);
    slot.ranges.push_back({is_virtual && first ? hash_of(ids[0]) : first, open(ids, 0)});
  }
  const SomeRuns runs(pick, is_virtual, is_damaged);
  Slot::Layer layer{runs.index, 0, {}};
  for (uint64_t first = 0, run = 0; run < runs.sizes.size(); first += runs.sizes[run++]) {
    std::vector<int64_t> numbers(runs.sizes[run]);  // A run's row has the values of its number, in version 1.
    std::iota(numbers.begin(), numbers.end(), first);
    layer.ranges.push_back({first, open(numbers, 1)});
  }
  if (!layer.ranges.empty()) slot.layers.push_back(layer);

  Bags bags;
  bags.samples = pick(4);
  bags.offsets.resize(bags.samples + 1);
  for (size_t bag = 0; bag < bags.samples; ++bag) bags.offsets[bag + 1] = bags.offsets[bag] + pick(4);
  const std::vector<int64_t> ids = some_ids(pick, bags.offsets.back());
  const std::vector<float> weights(ids.size(), slot.weighted ? 2 : 1);
  bags.streams.push_back({ids.data(), weights.data(), ids.size(), bags.samples, 0});
  const bool is_pooled = slot.pooling != Pooling::none;
  const size_t height = is_pooled ? bags.samples : ids.size(), width = slot.column + table.dim;
  std::vector<float> out(std::max<size_t>(1, height) * width), right(out.size());
  Lookup({slot}, {&bags}, {{out.data(), height, width}}, 0);
  if (is_damaged) return kDamaged;

  for (size_t row = 0; row < height; ++row) {
    const size_t first = is_pooled ? bags.offsets[row] : row, end = is_pooled ? bags.offsets[row + 1] : row + 1;
    float* sums = &right[row * width + slot.column];
    for (size_t term = first; term < end; ++term) {
      const uint64_t id = ids[term];
      const int64_t changed = id < SomeRuns::kIds ? runs.row_of[id] : Changes::kUnchanged;
      const uint64_t codes = changed >= 0 ? table.codes_of(changed, 1)
                             : changed == kNoRow || id >= uint64_t(rows) ? 0 : table.codes_of(id, 0);
      for (size_t c = 0; c < table.dim; ++c) sums[c] += weights[term] * Table::value(codes, c);
    }
    for (size_t c = 0; slot.pooling == Pooling::mean && end > first && c < table.dim; ++c) sums[c] *= 1.0f / (end - first);
  }
  CHECK(out == right);
  return kRight;
}

const std::map<std::string, Outcome (*)(Pick&)> kTargets{
    {"key-sets", key_sets}, {"run-indexes", run_indexes},       {"id-indexes", id_indexes}, {"layouts", layouts},
    {"records", records},   {"stored-vectors", stored_vectors}, {"slots", slots},
};

volatile uint64_t current;

void name_the_input(int) {
  dprintf(STDOUT_FILENO, "input %lu\n", current);
  _exit(1);
}

}  // namespace

extern "C" const char* __asan_default_options() { return "abort_on_error=1:quarantine_size_mb=4:malloc_context_size=0"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }

int main(int count, char** arguments) {
  CHECK(count == 5);
  const auto target = kTargets.at(arguments[1]);
  const uint64_t seed = std::stoull(arguments[2]), first = std::stoull(arguments[3]), end = first + std::stoull(arguments[4]);
  for (const int number : {SIGABRT, SIGPROF}) signal(number, name_the_input);
  uint64_t outcomes[3] = {};
  for (uint64_t number = first; number < end; ++number) {
    const itimerval timer{{}, {kMostCpuSeconds, 0}};
    if ((number - first) % kInputsATimer == 0) setitimer(ITIMER_PROF, &timer, nullptr);
    current = number;
    Pick pick{hash_of(seed << 32 | number)};
    try {
      outcomes[target(pick)] += 1;
    } catch (const std::invalid_argument&) {
      CHECK(pick.is_damaged);
      outcomes[kRefused] += 1;
    }
  }
  std::printf("%lu %lu %lu\n", outcomes[kRight], outcomes[kDamaged], outcomes[kRefused]);
}
