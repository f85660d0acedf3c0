// The Python face of the core. Its types are in server/_native.pyi.
#include "bindings.h"

#include "slot.h"

using namespace coldrow;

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
  bind_runs(module);
  bind_storage(module);
  bind_catalog(module);
  bind_lookup(module);
  bind_interaction(module);
  bind_layers(module);
  bind_meters(module);
}
