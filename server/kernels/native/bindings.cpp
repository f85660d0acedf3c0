// The Python face of the core. Its types are in server/_native.pyi.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <utility>

#include "checksum.h"
#include "lookup.h"
#include "meters.h"
#include "records.h"

namespace py = pybind11;
using namespace coldrow;
using namespace pybind11::literals;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Keeps the arrays that the bags point into.
struct OwnedBags : Bags {
  struct Source {
    py::object ids, weights;
  };
  std::vector<Source> sources;

  OwnedBags(size_t stream_count, size_t sample_count) : sources(stream_count) {
    streams.resize(stream_count);
    samples = sample_count;
  }

  // Adds streams that lie one after another in the arrays, each with the same number of bags.
  // Returns false if the lengths do not describe the ids; the caller works out why.
  bool add(const Array<int64_t>& targets, const Array<int64_t>& ids, const Array<int64_t>& lengths,
           const std::optional<Array<float>>& weights, const std::optional<Array<int64_t>>& id_counts) {
    const size_t count = targets.size(), bags = lengths.size() / std::max<size_t>(count, 1);
    if (bags * count != size_t(lengths.size()) || (weights && weights->size() != ids.size()) ||
        (id_counts && size_t(id_counts->size()) != count))
      return false;
    const int64_t* length = lengths.data();
    uint64_t first_id = 0;
    for (size_t index = 0; index < count; ++index) {
      const size_t first_offset = offsets.size();
      offsets.resize(first_offset + bags + 1);
      int64_t* offset = offsets.data() + first_offset;
      const uint64_t available = ids.size() - first_id;
      uint64_t total = 0;
      for (size_t bag = 0; bag < bags; ++bag) {
        const uint64_t size = *length++;  // A negative one becomes huge.
        if (size > available - total) return false;
        offset[bag + 1] = total += size;
      }
      if (id_counts && uint64_t(id_counts->data()[index]) != total) return false;
      const size_t target = targets.data()[index];
      streams.at(target) = {ids.data() + first_id, weights ? weights->data() + first_id : nullptr, total,
                            bags, first_offset};
      sources[target] = {ids, weights ? py::object(*weights) : py::object()};
      first_id += total;
    }
    return first_id == uint64_t(ids.size());
  }

  // The streams that hold an id outside [-1, limit). A negative limit allows any id.
  std::vector<size_t> out_of_range(const Array<int64_t>& limits) const {
    require(size_t(limits.size()) == streams.size(), "one limit for each stream");
    std::vector<size_t> found;
    for (size_t index = 0; index < streams.size(); ++index) {
      const Stream& stream = streams[index];
      const int64_t limit = limits.data()[index];
      if (limit < 0) continue;
      // Either term is negative for a bad id. Baseline x86-64 can vectorize this, unlike a compare.
      uint64_t signs = 0;
      for (size_t at = 0; at < stream.id_count; ++at)
        signs |= (uint64_t(stream.ids[at]) + 1) | (uint64_t(limit) - 1 - uint64_t(stream.ids[at]));
      if (signs >> 63) found.push_back(index);
    }
    return found;
  }
};

struct OwnedVectors : StoredVectors {
  using StoredVectors::StoredVectors;
  py::list arrays;

  // Item i has a bag of `lengths[i]` ids, and `sizes[i]` floats: one vector, or if unpooled one for each id.
  // Items that are not `current`, and those with another number of floats, are passed over.
  void add_items(uint32_t embedding, bool pooled, size_t dim, const Array<bool>& current, const Array<int64_t>& ids,
                 const Array<int64_t>& lengths, const std::optional<Array<float>>& weights,
                 const Array<float>& vectors, const Array<int64_t>& sizes) {
    require(lengths.size() == current.size() && sizes.size() == current.size(), "a length and a size for each item");
    require(!weights || weights->size() == ids.size(), "a weight for each id");
    arrays.append(py::make_tuple(ids, weights, vectors));
    size_t first_id = 0, first_float = 0;
    for (py::ssize_t item = 0; item < current.size(); ++item) {
      const size_t length = lengths.data()[item], size = sizes.data()[item], bags = pooled ? 1 : length;
      require(length <= ids.size() - first_id && size <= vectors.size() - first_float, "the lengths do not fit");
      for (size_t bag = 0; current.data()[item] && size == bags * dim && bag < bags; ++bag) {
        const size_t at = first_id + bag;
        add(embedding, {ids.data() + at, weights ? weights->data() + at : nullptr, pooled ? length : 1},
            vectors.data() + first_float + bag * dim, dim);
      }
      first_id += length;
      first_float += size;
    }
  }
};

struct Kernel {
  std::vector<Slot> slots;
  py::list owners;  // The Python objects that own the memory which the slots point into.

  using GivenRanges = std::vector<std::pair<uint64_t, py::object>>;
  std::vector<Slot::Range> take(const GivenRanges& given, const Shard* like) {
    require(!given.empty(), "a slot or a layer needs a shard");
    std::vector<Slot::Range> ranges;
    for (const auto& [first, object] : given) {
      ranges.push_back({first, object.cast<std::shared_ptr<Shard>>()});
      const Shard &model = like ? *like : *ranges.front().shard, &last = *ranges.back().shard;
      require(model.type == last.type && model.dim == last.dim, "a slot's shards must be alike");
      require(last.index.has_value() == (!like && model.index), "only whole bases are virtual");
      owners.append(object);
    }
    return ranges;
  }
};

struct PendingLookup {
  py::object kernel, outputs;
  std::optional<Lookup> lookup;
};

std::unique_ptr<PendingLookup> start(py::object self, const std::vector<const OwnedBags*>& owned,
                                     const py::tuple& matrices, int64_t sequence, OwnedVectors* stored) {
  const Kernel& kernel = self.cast<const Kernel&>();
  const std::vector<const Bags*> requests(owned.begin(), owned.end());
  std::vector<Output> outputs;
  for (py::handle item : matrices) {
    require(Array<float>::check_(item), "outputs are contiguous float32 arrays");
    auto matrix = py::reinterpret_borrow<Array<float>>(item);
    outputs.push_back({matrix.mutable_data(), size_t(matrix.shape(0)), size_t(matrix.shape(1))});
  }
  auto pending = std::make_unique<PendingLookup>();
  pending->kernel = std::move(self);
  pending->outputs = matrices;
  {
    py::gil_scoped_release unlocked;
    pending->lookup.emplace(kernel.slots, requests, outputs, sequence, stored);
  }
  return pending;
}

std::vector<RowCache::KeyRange> key_ranges(const std::vector<const Shard*>& shards) {
  std::vector<RowCache::KeyRange> ranges;
  for (const Shard* shard : shards) {
    require(shard->cache != nullptr, "the shard is resident");
    ranges.push_back({shard->first_key, shard->rows});
  }
  return ranges;
}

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

  py::class_<ChangeIndex, std::shared_ptr<ChangeIndex>>(module, "ChangeIndex")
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
      .def("has_changed", [](const ChangeIndex& index, uint32_t table, const Array<int64_t>& ids, int64_t sequence) {
        std::vector<int64_t> rows(ids.size(), ChangeIndex::kUnchanged);
        if (index.may_hold(table)) index.find(table, ids.data(), rows.size(), sequence, rows.data());
        Array<bool> changed(rows.size());
        for (size_t at = 0; at < rows.size(); ++at) changed.mutable_data()[at] = rows[at] != ChangeIndex::kUnchanged;
        return changed;
      });
}

void bind_storage(py::module_& module) {
  py::register_exception<StallError>(module, "StallError", py::register_exception<ReadError>(module, "ReadError"));

  py::class_<RowCache, std::shared_ptr<RowCache>>(module, "RowCache")
      .def_static("mapping_bytes", &RowCache::mapping_bytes)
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
      .def_property_readonly("uses_aio", &Reader::uses_aio);

  py::class_<Shard, std::shared_ptr<Shard>>(module, "Shard")
      .def(py::init([](RowType type, size_t dim, const Array<uint8_t>& rows, std::optional<IdIndex> index) {
             auto shard = std::make_shared<Shard>(type, dim, rows.shape(0), index);
             require(size_t(rows.shape(1)) == shard->record_bytes, "wrong row size");
             shard->resident = rows.data();
             return shard;
           }),
           "type"_a, "dim"_a, "rows"_a.noconvert(), "index"_a = py::none(), py::keep_alive<1, 4>(),
           py::keep_alive<1, 5>())
      .def(py::init([](RowType type, size_t dim, uint64_t rows, std::shared_ptr<RowCache> cache,
                       std::shared_ptr<Reader> reader, int fd, std::string name,
                       const std::string& file_id, uint32_t salt, std::optional<IdIndex> index) {
             FileId id;
             require(file_id.size() == id.size() && dim > 0, "bad file id or width");
             std::copy(file_id.begin(), file_id.end(), id.begin());
             auto shard = std::make_shared<Shard>(type, dim, rows, index);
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
                        "unknown"_a = shard.unknown.load(),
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

void bind_lookup(py::module_& module) {
  py::class_<OwnedBags>(module, "Bags")
      .def(py::init<size_t, size_t>(), "streams"_a, "samples"_a)
      .def("add", &OwnedBags::add)
      .def("out_of_range", &OwnedBags::out_of_range)
      .def("id_count", [](const OwnedBags& bags, size_t stream) { return bags.streams.at(stream).id_count; })
      .def("ids", [](const OwnedBags& bags, size_t index) {
        const Bags::Stream& stream = bags.streams.at(index);
        return Array<int64_t>(stream.id_count, stream.ids, bags.sources[index].ids);
      })
      .def("weights", [](const OwnedBags& bags, size_t index) -> std::optional<Array<float>> {
        const Bags::Stream& stream = bags.streams.at(index);
        if (!stream.weights) return std::nullopt;
        return Array<float>(stream.id_count, stream.weights, bags.sources[index].weights);
      })
      .def("lengths", [](const OwnedBags& bags, size_t index) {
        const Bags::Stream& stream = bags.streams.at(index);
        const int64_t* offsets = bags.offsets.data() + stream.first_offset;
        Array<int64_t> lengths(stream.bags);
        int64_t* out = lengths.mutable_data();
        for (size_t bag = 0; bag < stream.bags; ++bag) out[bag] = offsets[bag + 1] - offsets[bag];
        return lengths;
      });

  py::class_<PendingLookup>(module, "PendingLookup")
      .def("finish", [](PendingLookup& pending, int64_t patience_ms) {
        if (pending.lookup->fetch().reads() > 0) {
          py::gil_scoped_release unlocked;
          pending.lookup->finish(std::chrono::milliseconds(patience_ms));
        }
        return std::make_pair(pending.lookup->fetch().reads(), pending.lookup->fetch().read_seconds());
      });

  py::class_<Kernel>(module, "Kernel")
      .def(py::init<>())
      .def("add_slot", [](Kernel& kernel, size_t stream, Pooling pooling, bool weighted, size_t output,
                          size_t column, const Kernel::GivenRanges& ranges) {
        kernel.slots.push_back({stream, pooling, weighted, output, column, kernel.take(ranges, nullptr), {}});
      })
      .def("add_layer", [](Kernel& kernel, py::object index, uint32_t table, const Kernel::GivenRanges& ranges) {
        Slot& slot = kernel.slots.at(kernel.slots.size() - 1);
        slot.layers.push_back({index.cast<std::shared_ptr<ChangeIndex>>(), table, kernel.take(ranges, &slot.shape())});
        kernel.owners.append(index);
      })
      .def("use_stored", [](Kernel& kernel, int32_t embedding, size_t column) {
        Slot& slot = kernel.slots.at(kernel.slots.size() - 1);
        slot.stored_embedding = embedding;
        slot.stored_column = column;
      })
      .def("start", &start, "requests"_a, "outputs"_a, "sequence"_a, "stored"_a = nullptr);
}

void bind_catalog(py::module_& module) {
  py::class_<OwnedVectors>(module, "StoredVectors")
      .def(py::init<int64_t>())
      .def("add", &OwnedVectors::add_items)
      .def_property_readonly("used", [](const OwnedVectors& vectors) { return vectors.used; })
      .def_property_readonly("stale", [](const OwnedVectors& vectors) { return vectors.stale; });

  // The matrices' rows are numbered through. `rows` picks among them.
  module.def("split_records", [](const std::vector<Array<uint32_t>>& matrices, const Array<int64_t>& rows,
                                 size_t sections) {
    std::vector<RecordView> records;
    for (py::ssize_t index = 0; index < rows.size(); ++index) {
      size_t row = rows.data()[index], number = 0;
      while (row >= size_t(matrices.at(number).shape(0))) row -= matrices[number++].shape(0);
      const size_t width = matrices[number].shape(1);
      records.push_back({const_cast<uint32_t*>(matrices[number].data()) + row * width, width});
    }
    Array<int64_t> states(records.size()), lengths({sections, records.size()});
    Array<uint32_t> flat(measure_records(records, sections, states.mutable_data(), lengths.mutable_data()));
    split_records(records, sections, lengths.data(), flat.mutable_data());
    return py::make_tuple(states, lengths, flat);
  });
  module.def("join_records", [](const Array<int64_t>& states, const Array<int64_t>& lengths,
                                const Array<uint32_t>& flat, const Array<bool>& chosen, size_t width) {
    require(lengths.shape(1) == states.size() && chosen.size() == states.size(), "a state and lengths for each record");
    const size_t count = std::count(chosen.data(), chosen.data() + chosen.size(), true);
    Array<uint32_t> matrix({count, width});
    uint32_t* next = matrix.mutable_data();
    std::fill_n(next, matrix.size(), 0);
    std::vector<RecordView> records;
    for (py::ssize_t index = 0; index < chosen.size(); ++index)
      records.push_back({chosen.data()[index] ? std::exchange(next, next + width) : nullptr, width});
    join_records(records, lengths.shape(0), states.data(), lengths.data(), flat.data(), flat.size());
    return matrix;
  });
}

// Each call is one step, as it keeps the GIL. A Python lock that every request takes makes threads queue for both.
struct Count {
  int64_t value;
};

void bind_meters(py::module_& module) {
  py::class_<Count>(module, "Count")
      .def(py::init<int64_t>())
      .def_readonly("value", &Count::value)
      .def("add", [](Count& count, int64_t more) { return count.value += more; })
      .def("add_up_to", [](Count& count, int64_t more, int64_t most) {
        return more <= most - count.value && (count.value += more, true);
      })
      .def("add_unless_zero", [](Count& count) { return count.value && ++count.value; });
  module.def("meter_tensors", &meter_tensors);
  module.def("limit_tensors", &limit_tensors);
  module.def("unlimit_tensors", &unlimit_tensors);
  module.def("meter_received", &meter_received);
  module.def("allow_received", &allow_received);
  module.def("received_by_port", [] { return Array<uint32_t>(kPorts, received_by_port()); });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::enum_<RowType>(module, "RowType")
      .value("fp32", RowType::fp32)
      .value("fp16", RowType::fp16)
      .value("int8", RowType::int8)
      .value("int4", RowType::int4)
      .value("int2", RowType::int2)
      .value("raw", RowType::raw);
  py::enum_<Pooling>(module, "Pooling")
      .value("sum", Pooling::sum)
      .value("mean", Pooling::mean)
      .value("none", Pooling::none);
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  bind_checksums(module);
  bind_indexes(module);
  bind_storage(module);
  bind_catalog(module);
  bind_lookup(module);
  bind_meters(module);
}
