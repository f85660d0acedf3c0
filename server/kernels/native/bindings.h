// What the files that bind the core to Python share. Each bind_*.cpp binds one job, and bindings.cpp lists them.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace coldrow {

namespace py = pybind11;
using namespace pybind11::literals;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void bind_checksums(py::module_& module);
void bind_indexes(py::module_& module);
void bind_runs(py::module_& module);
void bind_storage(py::module_& module);
void bind_catalog(py::module_& module);
void bind_lookup(py::module_& module);
void bind_interaction(py::module_& module);
void bind_layers(py::module_& module);
void bind_meters(py::module_& module);

}  // namespace coldrow
