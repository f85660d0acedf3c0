// Tables whose every row is known, for stress.cpp and decoders.cpp. Values are 0 to 3,
// so sums are exact in any order.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>

#include "checksum.h"
#include "lookup.h"
#include "runs.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "%s:%d: %s fails\n", __FILE__, __LINE__, #condition), std::abort()))

using namespace coldrow;
using Bytes = std::vector<uint8_t>;
using Random = std::mt19937_64;

enum class Kind { ssd, resident, laid_out };
constexpr int64_t kDeleted = -1;
constexpr size_t kIdsWithoutRows = 40;

struct Table {
  uint32_t number;
  RowType type;
  size_t dim, rows;
  bool is_virtual;
  std::vector<Kind> kinds;  // One for each shard.
  // For each changed id: by batch, the batch again, or kDeleted. It is fixed before any thread starts.
  // The batches below kDeleted are runs.
  std::map<int64_t, std::map<int64_t, int64_t>> history{};

  // From `rows` on, these have no row in the shards.
  int64_t id_of(size_t place) const { return is_virtual ? int64_t(hash_of(place + 1) << 1) | 1 : place; }

  // The batch that wrote the row, 0 for the shards, or kDeleted.
  int64_t version_of(size_t place, int64_t sequence) const {
    const auto changes = history.find(id_of(place));
    if (changes != history.end()) {
      auto after = changes->second.upper_bound(sequence);
      if (after != changes->second.begin()) return (--after)->second;
    }
    return place < rows ? 0 : kDeleted;
  }

  uint64_t codes_of(int64_t id, int64_t version) const { return hash_of(hash_of(id) + 8 * version + number); }
  static unsigned value(uint64_t codes, size_t column) { return (codes >> column % 63) & 3; }

  Bytes record(int64_t id, int64_t version, bool with_tail) const {
    constexpr uint8_t kHalves[] = {0, 0x3c, 0x40, 0x42};  // The high bytes of 0 to 3.
    const size_t bytes = encoded_bytes(type, dim), bits = type == RowType::int8 ? 8 : type == RowType::int4 ? 4 : 2;
    Bytes row(bytes + (with_tail ? Shard::kTailBytes : 0));
    if (type >= RowType::int8) row[1] = kHalves[1];
    for (size_t column = 0; column < dim; ++column) {
      const unsigned code = value(codes_of(id, version), column);
      const float number = code;
      if (type == RowType::fp32) std::memcpy(&row[4 * column], &number, 4);
      else if (type == RowType::fp16) row[2 * column + 1] = kHalves[code];
      else row[kScaleBiasBytes + column * bits / 8] |= code << column * bits % 8;
    }
    if (with_tail) std::memcpy(&row[bytes], &id, sizeof id);
    return row;
  }
};

// A few hot rows, so that hits, changes and evictions all meet.
inline size_t draw_place(const Table& table, Random& random) {
  const size_t places = table.rows + kIdsWithoutRows;
  return (random() % 3 ? random() % 24 * 997 : random()) % places;
}

// A table file without a name, which grows by whole blocks.
struct File {
  File(const std::string& folder, uint32_t record_bytes, uint32_t salt) {
    std::string path = folder + "/rows-XXXXXX";
    writing = mkstemp(path.data());
    int reading = open(path.c_str(), O_RDONLY | O_DIRECT);
    if (reading < 0) reading = open(path.c_str(), O_RDONLY);
    CHECK(writing >= 0 && reading >= 0 && unlink(path.c_str()) == 0);
    opened = std::make_shared<TableFile>(reading, path, salt, record_bytes);
    close(reading);
  }
  File(const File&) = delete;
  ~File() { close(writing); }

  // Returns the first one's row.
  int64_t append(const std::vector<Bytes>& records) {
    const int64_t first_row = blocks * opened->rows_per_block;
    for (size_t first = 0; first < records.size(); first += opened->rows_per_block, ++blocks) {
      Bytes block(opened->block_bytes);
      for (size_t row = 0; row < opened->rows_per_block && first + row < records.size(); ++row)
        std::copy(records[first + row].begin(), records[first + row].end(), block.begin() + row * opened->row_bytes);
      seal_block(block.data(), block.size(), opened->salt + blocks);
      CHECK(pwrite(writing, block.data(), block.size(), kPageBytes + blocks * block.size()) == ssize_t(block.size()));
    }
    return first_row;
  }

  int writing;
  uint64_t blocks = 0;
  std::shared_ptr<TableFile> opened;
};

// Sorted keys, in the shape that server/bundle/runs.py gives them.
struct StoredKeys {
  explicit StoredKeys(const std::vector<uint64_t>& keys) : count(keys.size()) {
    if (keys.empty()) return;
    first = keys.front();
    while ((keys.back() - first) >> shift >= std::max<uint64_t>(128, 12 * count)) ++shift;
    groups = ((keys.back() - first) >> shift >> 6) + 1;
    data.resize(KeySet::bytes_for(shift, groups, count));
    KeySet::write(data.data(), keys.data(), shift, groups, count);
  }

  KeySet open() const { return {data.data(), first, shift, groups, count}; }

  uint64_t first = 0;
  unsigned shift = 0;
  size_t groups = 0, count;
  Bytes data;
};

// One shard's rows and indexes. Each array has its exact size, so that a read past it is seen.
struct Stored {
  uint64_t first = 0, rows = 0;
  FileId id{};
  bool has_tails = false;
  Bytes resident;
  std::unique_ptr<File> file, packed;
  std::optional<IdIndex> index;
  std::vector<uint64_t> twins, words;
  std::vector<uint32_t> starts, before, places;
  std::vector<uint16_t> prints;

  void add_rows(const std::vector<Bytes>& records, Kind kind, const std::string& folder, Random& random) {
    if (kind == Kind::resident) {
      for (const Bytes& record : records) resident.insert(resident.end(), record.begin(), record.end());
      resident.shrink_to_fit();
    } else {
      file = std::make_unique<File>(folder, records.at(0).size(), random());
      file->append(records);
    }
  }

  // A large shift makes twins and false matches common.
  void add_index(const std::vector<int64_t>& ids, unsigned shift) {
    const uint64_t first_hash = hash_of(ids.front());
    const auto prefix = [&](size_t row) { return (hash_of(ids[row]) - first_hash) >> shift; };
    starts.resize((prefix(rows - 1) >> 16) + 2);
    prints.resize(rows);
    for (size_t row = 0; row < rows; ++row) {
      prints[row] = uint16_t(prefix(row));
      starts[(prefix(row) >> 16) + 1] += 1;
      if ((row && prefix(row - 1) == prefix(row)) || (row + 1 < rows && prefix(row + 1) == prefix(row)))
        twins.insert(twins.end(), {hash_of(ids[row]), row});
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    twins.shrink_to_fit();
    index = {first_hash, shift, starts.size() - 1, twins.size() / 2, rows, twins.data(), starts.data(), prints.data()};
  }

  // Of a random half of the rows, in a random order.
  void add_layout(const std::vector<Bytes>& records, const std::string& folder, Random& random) {
    places.resize(rows / 2);
    std::iota(places.begin(), places.end(), 0);
    std::shuffle(places.begin(), places.end(), random);
    words.resize((rows + 63) / 64);
    before.resize(words.size());
    std::vector<Bytes> copies(places.size());
    for (size_t row = 0, rank = 0; row < rows; ++row) {
      if (row % 64 == 0) before[row / 64] = rank;
      if (random() % (rows - row) >= places.size() - rank) continue;
      words[row / 64] |= uint64_t{1} << row % 64;
      copies[places[rank++]] = records[row];
    }
    packed = std::make_unique<File>(folder, records[0].size(), random());
    packed->append(copies);
  }
};

inline std::vector<Stored> store(const Table& table, const std::string& folder, Random& random) {
  std::vector<int64_t> all(table.rows);
  for (size_t place = 0; place < table.rows; ++place) all[place] = table.id_of(place);
  if (table.is_virtual) std::sort(all.begin(), all.end(), [](auto a, auto b) { return hash_of(a) < hash_of(b); });

  std::vector<Stored> shards(table.kinds.size());
  for (size_t number = 0; number < shards.size(); ++number) {
    const size_t first = table.rows * number / shards.size(), end = table.rows * (number + 1) / shards.size();
    const std::vector<int64_t> ids(all.begin() + first, all.begin() + end);
    std::vector<Bytes> records;
    for (int64_t id : ids) records.push_back(table.record(id, 0, table.is_virtual));
    Stored& shard = shards[number];
    shard.first = table.is_virtual && number ? hash_of(ids.front()) : first;
    shard.rows = ids.size();
    shard.id = {uint8_t(table.number), uint8_t(number)};
    if (table.is_virtual) shard.add_index(ids, number % 2 ? 41 : 48);
    if (table.kinds[number] == Kind::laid_out) shard.add_layout(records, folder, random);
    shard.add_rows(records, table.kinds[number], folder, random);
  }
  return shards;
}

// A shard's changed rows. A run of a shard on SSD is read through the cache.
struct Run {
  uint64_t shard_first_key;
  StoredKeys written, deleted;
  Stored rows;
};

// Three runs for each shard. It enters their changes in the table's history.
inline std::vector<Run> store_runs(Table& table, const std::vector<Stored>& shards, const std::string& folder,
                                   Random& random) {
  std::vector<Run> runs;
  for (size_t number = 0; number < shards.size(); ++number) {
    const uint64_t first = shards[number].first, last = number + 1 < shards.size() ? shards[number + 1].first - 1 : UINT64_MAX;
    for (int64_t version = kDeleted - 3; version < kDeleted; ++version) {
      std::map<uint64_t, int64_t> changes[2];  // The written ids and the deleted ones, by key.
      for (size_t left = 20 + table.rows / 8; left; --left) {
        const int64_t id = table.id_of(draw_place(table, random));
        const uint64_t key = table.is_virtual ? hash_of(id) : id;
        if (first <= key && key <= last) changes[random() % 5 == 0][key] = id;
      }
      std::vector<uint64_t> written, deleted;
      std::vector<Bytes> records;
      for (const auto& [key, id] : changes[1]) deleted.push_back(key), table.history[id][version] = kDeleted;
      for (const auto& [key, id] : changes[0]) {
        written.push_back(key), table.history[id][version] = version;
        records.push_back(table.record(id, version, table.is_virtual));
      }
      runs.push_back({first, StoredKeys(written), StoredKeys(deleted), {}});
      Stored& rows = runs.back().rows;
      rows.rows = records.size();
      rows.id = {uint8_t(table.number), uint8_t(number), uint8_t(-version)};
      rows.has_tails = table.is_virtual;
      rows.add_rows(records, table.kinds[number], folder, random);
    }
  }
  return runs;
}
