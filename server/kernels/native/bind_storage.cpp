// Binds what holds rows: checksums, indexes, the row cache, readers and shards.
#include "bindings.h"
#include "checksum.h"
#include "fetch.h"

namespace coldrow {
namespace {

std::vector<RowCache::KeyRange> key_ranges(const std::vector<const Shard*>& shards) {
  std::vector<RowCache::KeyRange> ranges;
  for (const Shard* shard : shards) {
    require(shard->cache != nullptr, "the shard is resident");
    ranges.push_back({shard->first_key, shard->rows});
  }
  return ranges;
}

}  // namespace

void bind_checksums(py::module_& module) {
  module.def("crc32c", [](const Array<uint8_t>& data, uint32_t crc) {
    return crc32c(crc, data.data(), data.size());
  });
  module.def("seal_blocks", [](Array<uint8_t> blocks, uint64_t seed) {
    const size_t count = blocks.shape(0), bytes = blocks.shape(1);
    require(bytes >= kPageBytes, "a block is at least a page");
    uint8_t* data = blocks.mutable_data();
    py::gil_scoped_release unlocked;
    for (size_t index = 0; index < count; ++index) seal_block(data + index * bytes, bytes, seed + index);
  }, "blocks"_a.noconvert(), "seed"_a);
  module.def("damaged_blocks", [](const Array<uint8_t>& blocks, uint64_t seed) {
    const size_t count = blocks.shape(0), bytes = blocks.shape(1);
    require(bytes >= kPageBytes, "a block is at least a page");
    const uint8_t* data = blocks.data();
    py::gil_scoped_release unlocked;
    std::vector<size_t> damaged;
    for (size_t index = 0; index < count; ++index) {
      if (!block_is_sound(data + index * bytes, bytes, seed + index)) damaged.push_back(index);
    }
    return damaged;
  });
}

void bind_indexes(py::module_& module) {
  py::class_<IdIndex>(module, "IdIndex")
      .def(py::init([](const Array<uint8_t>& data, uint64_t first_hash, unsigned shift, size_t groups, size_t twins,
                       size_t rows) {
             const uint8_t *starts = data.data() + 16 * twins, *prints = starts + 4 * (groups + 1);
             require(shift <= 48 && prints + 2 * rows == data.data() + data.size(), "the index has another size");
             return IdIndex{first_hash, shift, groups, twins, rows, reinterpret_cast<const uint64_t*>(data.data()),
                            reinterpret_cast<const uint32_t*>(starts), reinterpret_cast<const uint16_t*>(prints)};
           }),
           py::keep_alive<1, 2>())
      .def("rows_of", [](const IdIndex& index, const Array<int64_t>& ids) {
        Array<int64_t> rows(ids.size());
        std::transform(ids.data(), ids.data() + ids.size(), rows.mutable_data(),
                       [&](int64_t id) { return index.find(hash_of(id)); });
        return rows;
      });

  py::class_<Changes, std::shared_ptr<Changes>>(module, "Changes")
      .def("has_changed", [](const Changes& index, uint32_t table, const Array<int64_t>& ids, int64_t sequence) {
        std::vector<int64_t> rows(ids.size(), Changes::kUnchanged);
        if (index.may_hold(table)) index.find(table, ids.data(), rows.size(), sequence, rows.data());
        Array<bool> changed(rows.size());
        for (size_t at = 0; at < rows.size(); ++at) changed.mutable_data()[at] = rows[at] != Changes::kUnchanged;
        return changed;
      });

  py::class_<ChangeIndex, Changes, std::shared_ptr<ChangeIndex>>(module, "ChangeIndex")
      .def_static("bytes_for", &ChangeIndex::bytes_for)
      .def(py::init([](const Array<uint8_t>& memory) {  // A reader's mapping is read-only, and it writes nothing.
             return std::make_shared<ChangeIndex>(const_cast<uint8_t*>(memory.data()), memory.size());
           }),
           "memory"_a.noconvert(), py::keep_alive<1, 2>())
      .def_property_readonly("capacity", &ChangeIndex::capacity)
      .def_property_readonly("used", &ChangeIndex::used)
      .def_property_readonly("sequence", &ChangeIndex::sequence)
      .def_property_readonly("superseded", &ChangeIndex::superseded)
      .def("publish", &ChangeIndex::publish)
      .def("supersede", &ChangeIndex::supersede)
      .def("add", [](ChangeIndex& index, uint32_t table, const Array<int64_t>& ids, const Array<int64_t>& rows,
                     int64_t sequence) {
        require(ids.size() == rows.size(), "a row for each id");
        py::gil_scoped_release unlocked;
        index.add(table, ids.data(), rows.data(), ids.size(), sequence);
      })
      .def("ids_at", [](const ChangeIndex& index, const std::vector<Array<int64_t>>& rows) {
        std::vector<std::vector<int64_t>> named;
        for (const Array<int64_t>& of_table : rows) named.emplace_back(of_table.data(), of_table.data() + of_table.size());
        {
          py::gil_scoped_release unlocked;
          index.name_rows(named);
        }
        py::list ids;
        for (const std::vector<int64_t>& of_table : named) ids.append(Array<int64_t>(of_table.size(), of_table.data()));
        return ids;
      });
}

void bind_storage(py::module_& module) {
  py::register_exception<StallError>(module, "StallError", py::register_exception<ReadError>(module, "ReadError"));

  py::class_<RowCache, std::shared_ptr<RowCache>>(module, "RowCache")
      .def_static("mapping_bytes", &RowCache::mapping_bytes)
      .def_static("partitions_for", &RowCache::partitions_for)
      .def(py::init([](Array<uint8_t> mapping, uint64_t size_bytes, uint32_t row_bytes) {
             require(size_t(mapping.size()) >= RowCache::mapping_bytes(size_bytes), "mapping too small");
             return std::make_shared<RowCache>(mapping.mutable_data(), size_bytes, row_bytes);
           }),
           "mapping"_a.noconvert(), "size_bytes"_a, "row_bytes"_a, py::keep_alive<1, 2>())
      .def("hot_rows", [](RowCache& cache, const std::vector<const Shard*>& shards) {
        std::vector<RowCache::HotRows> found;
        {
          py::gil_scoped_release unlocked;
          found = cache.hot_rows(key_ranges(shards));
        }
        py::list arrays;
        for (RowCache::HotRows& of_file : found) {
          Array<int64_t> rows(of_file.size());
          Array<uint8_t> uses(of_file.size());
          std::transform(of_file.begin(), of_file.end(), rows.mutable_data(), [](auto hot) { return hot.row; });
          std::transform(of_file.begin(), of_file.end(), uses.mutable_data(), [](auto hot) { return hot.uses; });
          arrays.append(py::make_tuple(rows, uses));
          RowCache::HotRows().swap(of_file);
        }
        return arrays;
      })
      .def("replay", [](RowCache& cache, const Array<uint64_t>& keys, const Array<uint32_t>& row_bytes,
                        const Array<int64_t>& requests) {
        require(keys.size() == row_bytes.size() && keys.size() == requests.size(), "a size and a request for each key");
        Array<bool> missed(keys.size());
        cache.replay(keys.data(), row_bytes.data(), requests.data(), keys.size(), missed.mutable_data());
        return missed;
      })
      .def("demote", [](RowCache& cache, const std::vector<const Shard*>& shards) {
        cache.demote(key_ranges(shards));
      }, WithoutGil())
      .def("stats", [](RowCache& cache) {
        const RowCache::Stats stats = [&] {
          py::gil_scoped_release unlocked;  // Another worker may hold the cache's lock.
          return cache.stats();
        }();
        return py::dict("size_bytes"_a = stats.size_bytes, "index_bytes"_a = stats.index_bytes,
                        "used_bytes"_a = stats.used_bytes, "rows"_a = stats.rows,
                        "row_bytes"_a = stats.row_bytes, "evictions"_a = stats.evictions);
      });

  py::class_<Reader, std::shared_ptr<Reader>>(module, "Reader")
      .def(py::init<bool, unsigned>(), "want_aio"_a, "depth"_a)
      .def_property_readonly("uses_aio", &Reader::uses_aio)
      .def_property_readonly("handed_over", &Reader::handed_over);

  py::class_<Shard, std::shared_ptr<Shard>>(module, "Shard")
      .def(py::init([](RowType type, size_t dim, const Array<uint8_t>& rows, std::optional<IdIndex> index,
                       bool has_tails) {
             auto shard = std::make_shared<Shard>(type, dim, rows.shape(0), index, has_tails);
             require(size_t(rows.shape(1)) == shard->record_bytes, "wrong row size");
             shard->resident = rows.data();
             return shard;
           }),
           "type"_a, "dim"_a, "rows"_a.noconvert(), "index"_a = py::none(), "has_tails"_a = false,
           py::keep_alive<1, 4>(), py::keep_alive<1, 5>())
      .def(py::init([](RowType type, size_t dim, uint64_t rows, std::shared_ptr<RowCache> cache,
                       std::shared_ptr<Reader> reader, int fd, std::string name,
                       const std::string& file_id, uint32_t salt, std::optional<IdIndex> index, bool has_tails) {
             FileId id;
             require(file_id.size() == id.size() && dim > 0, "bad file id or width");
             std::copy(file_id.begin(), file_id.end(), id.begin());
             auto shard = std::make_shared<Shard>(type, dim, rows, index, has_tails);
             shard->file = std::make_shared<TableFile>(fd, std::move(name), salt, shard->record_bytes);
             shard->first_key = cache->keys_for(id, rows);
             shard->cache = std::move(cache);
             shard->reader = std::move(reader);
             return shard;
           }),
           py::keep_alive<1, 5>(), py::keep_alive<1, 11>())
      .def("lay_out", [](Shard& shard, const Array<uint8_t>& index, uint64_t copies, int fd, std::string name,
                         uint32_t salt) {
        const uint64_t words = (shard.rows + 63) / 64;
        require(shard.cache && !shard.index && copies <= shard.rows && uint64_t(index.size()) == 12 * words + 4 * copies,
                "the layout does not fit the shard");
        const auto* before = reinterpret_cast<const uint32_t*>(index.data() + 8 * words);
        shard.layout = {reinterpret_cast<const uint64_t*>(index.data()), before, before + words, copies};
        shard.packed = std::make_shared<TableFile>(fd, std::move(name), salt, shard.record_bytes);
      }, py::keep_alive<1, 2>())
      .def("counters", [](const Shard& shard) {
        return py::dict("lookups"_a = shard.lookups.load(), "misses"_a = shard.misses.load(),
                        "unknown"_a = shard.unknown.load(), "repeated"_a = shard.repeated.load(),
                        "rows_read"_a = shard.rows_read.load(), "reads"_a = shard.reads.load());
      })
      .def("warm", [](Shard& shard, const Array<int64_t>& rows, const Array<uint8_t>& uses,
                      int64_t patience_ms) {
        require(shard.cache && rows.size() == uses.size(), "a cached shard, and a count for each row");
        Fetch fetch;
        for (py::ssize_t index = 0; index < rows.size(); ++index) {
          const int64_t id = rows.data()[index];
          const uint64_t row = shard.index ? shard.index->find(hash_of(id)) : id;
          if (row < shard.rows) fetch.wants.push_back({&shard, row, id, uses.data()[index], 0});
        }
        py::gil_scoped_release unlocked;
        fetch.start();
        fetch.finish(std::chrono::milliseconds(patience_ms), true);
        return fetch.reads();
      });
}

}  // namespace coldrow
