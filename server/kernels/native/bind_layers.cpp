// Binds linear layers and their chains.
#include "bindings.h"
#include "chain.h"
#include "meters.h"

namespace coldrow {
namespace {

constexpr size_t kLeastProductsWithoutGil = 1 << 20;  // Fewer take less time than getting the GIL back.

// A step's operand is a vector, the number of one of the chain's values, or None.
using StepArguments = std::pair<Finish::Kind, py::object>;
using LinkArguments = std::pair<std::shared_ptr<Layer>, std::vector<StepArguments>>;

std::shared_ptr<Layer> float_layer(const Array<float>& weights, const std::string& instruction_set) {
  require(weights.ndim() == 2, "a layer's weights are a matrix");
  py::gil_scoped_release without_gil;
  return std::make_shared<Layer>(weights.data(), weights.shape(0), weights.shape(1), instruction_set);
}

std::shared_ptr<Layer> int8_layer(const Array<int8_t>& codes, const Array<float>& scales, const Array<float>& sums,
                                  const Array<float>& bias, const std::string& instruction_set) {
  require(codes.ndim() == 2, "a layer's weights are a matrix");
  for (const Array<float>* vector : {&scales, &sums, &bias})
    require(vector->size() == codes.shape(0), "a vector needs a number for each output");
  py::gil_scoped_release without_gil;
  return std::make_shared<Layer>(codes.data(), codes.shape(0), codes.shape(1), instruction_set, scales.data(),
                                 sums.data(), bias.data());
}

Chain chain_of(const std::vector<LinkArguments>& given) {
  std::vector<Link> links;
  for (const auto& [layer, steps] : given) {
    require(bool(layer), "a link needs a layer");
    links.push_back({layer, {}});
    for (const auto& [kind, operand] : steps) {
      Link::Step step{kind, {}, SIZE_MAX};
      if (py::isinstance<py::int_>(operand)) {
        step.value = operand.cast<size_t>();
      } else if (!operand.is_none()) {
        const auto vector = operand.cast<Array<float>>();
        step.vector.assign(vector.data(), vector.data() + vector.size());
      }
      links.back().steps.push_back(std::move(step));
    }
  }
  return Chain(std::move(links));
}

// The blocks lie side by side along their last axis.
py::array run_chain(const Chain& chain, const std::vector<Array<float>>& arrays) {
  require(!arrays.empty() && arrays[0].ndim() > 0, "a chain needs rows");
  std::vector<py::ssize_t> shape(arrays[0].shape(), arrays[0].shape() + arrays[0].ndim() - 1);
  std::vector<ColumnBlock> blocks;
  size_t width = 0, rows = 1;
  for (const Array<float>& array : arrays) {
    require(std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + std::max<int>(array.ndim(), 1) - 1) &&
                array.ndim() > 0,
            "the blocks differ in their rows");
    blocks.push_back({array.data(), size_t(array.shape(shape.size()))});
    width += blocks.back().width;
  }
  require(width == chain.inputs(), "the rows are not as wide as the layer");
  for (py::ssize_t size : shape) rows *= size;
  shape.push_back(chain.outputs());

  TensorMemory out = metered_memory(rows * chain.outputs() * sizeof(float));
  const TensorMemory scratch = metered_memory(chain.scratch_bytes(rows));
  {
    std::optional<py::gil_scoped_release> without_gil;
    if (rows * chain.weights() >= kLeastProductsWithoutGil) without_gil.emplace();
    chain.run(blocks, rows, static_cast<float*>(out.get()), scratch.get());
  }
  const py::capsule owner(out.get(), out.get_deleter());
  return Array<float>(shape, static_cast<float*>(out.release()), owner);
}

}  // namespace

void bind_layers(py::module_& module) {
  py::enum_<Finish::Kind>(module, "Finish")
      .value("add", Finish::add)
      .value("multiply", Finish::multiply)
      .value("relu", Finish::relu);
  py::class_<Layer, std::shared_ptr<Layer>>(module, "LinearLayer")
      .def(py::init(&float_layer), "weights"_a, "instruction_set"_a)
      .def(py::init(&int8_layer), "codes"_a, "scales"_a, "sums"_a, "bias"_a, "instruction_set"_a);
  py::class_<Chain>(module, "Chain").def(py::init(&chain_of), "links"_a).def("run", &run_chain, "blocks"_a);
  module.def("layer_instruction_sets", &layer_instruction_sets);
  module.attr("MOST_INT8_INPUTS") = kMostInt8Inputs;
}

}  // namespace coldrow
