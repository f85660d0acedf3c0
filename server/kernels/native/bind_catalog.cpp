// Binds a catalog's records and stored vectors.
#include <utility>

#include "bindings.h"
#include "records.h"
#include "stored.h"

namespace coldrow {
namespace {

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

}  // namespace

void bind_catalog(py::module_& module) {
  py::class_<StoredVectors>(module, "StoredVectorsBase");
  py::class_<OwnedVectors, StoredVectors>(module, "StoredVectors")
      .def(py::init<int64_t>())
      .def("add", &OwnedVectors::add_items)
      .def_property_readonly("used", [](const OwnedVectors& vectors) { return vectors.used; })
      .def_property_readonly("stale", [](const OwnedVectors& vectors) { return vectors.stale; });

  // The matrices' rows are numbered through. `rows` picks among them.
  module.def("split_records", [](const std::vector<Array<uint32_t>>& matrices, const Array<int64_t>& rows,
                                 const Array<uint32_t>& given_rules) {
    require(given_rules.ndim() == 2 && given_rules.shape(1) == 3, "three numbers for each section");
    const size_t sections = given_rules.shape(0);
    std::vector<SectionRule> rules(sections);
    for (size_t section = 0; section < sections; ++section) {
      const uint32_t* rule = given_rules.data() + 3 * section;
      rules[section] = {SectionRule::Kind(rule[0]), rule[1], rule[2]};
    }
    std::vector<RecordView> records;
    for (py::ssize_t index = 0; index < rows.size(); ++index) {
      size_t row = rows.data()[index], number = 0;
      while (row >= size_t(matrices.at(number).shape(0))) row -= matrices[number++].shape(0);
      const size_t width = matrices[number].shape(1);
      records.push_back({const_cast<uint32_t*>(matrices[number].data()) + row * width, width});
    }
    Array<int64_t> states(records.size()), lengths({sections, records.size()});
    Array<uint32_t> flat(measure_records(records, rules, states.mutable_data(), lengths.mutable_data()));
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

}  // namespace coldrow
