#include "layer.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "targets.h"

namespace coldrow {

struct LayerKernels {
  const char* name;
  size_t group;  // An int8 panel keeps so many inputs of one output together.
  void (*in_fp32)(const Layer&, const LayerTask&);
  void (*in_int8)(const Layer&, const LayerTask&);
};

namespace {

constexpr size_t kLineBytes = 64, kHugePageBytes = 2 << 20;
// A slice is the part of a block whose weights stay in the first-level cache while each row picks among them.
constexpr size_t kSliceDepth = 88, kSlices = 3, kSliceRoom = kSliceDepth + 8;
constexpr size_t kMostSparsePanels = 8;

// A row's inputs that are not zero, within a slice.
struct Nonzeros {
  float values[kSliceRoom];
  uint32_t places[kSliceRoom];  // Where each one's weights lie in a panel, in floats.
};

size_t code_stride(size_t inputs) { return rounded_up(inputs, kLineBytes) + kLineBytes / 2; }

#if defined(__x86_64__)

// For each mask of eight lanes, the numbers of the lanes that are set.
constexpr auto kSetLanes = [] {
  std::array<uint64_t, 256> lanes{};
  for (uint64_t mask = 0; mask < lanes.size(); ++mask) {
    for (int lane = 7; lane >= 0; --lane) lanes[mask] = mask >> lane & 1 ? lanes[mask] << 8 | lane : lanes[mask];
  }
  return lanes;
}();

// GCC lacks `_mm_loadu_si32` before version 11, and fills the wrong lane with it before 11.3.
inline int32_t word_at(const void* place) {
  int32_t word;
  std::memcpy(&word, place, sizeof word);
  return word;
}

BEGIN_TARGET("avx2,fma")
namespace avx2 {

constexpr size_t kLanes = 8, kTileRows = 6, kTilePanels = 1, kWidePanels = 4, kGroup = 2;
using Floats = __m256;
using Ints = __m256i;
using Code = int16_t;  // The instruction for bytes would saturate.

inline Floats splat(const float* value) { return _mm256_set1_ps(*value); }
inline Floats load(const float* values) { return _mm256_loadu_ps(values); }
inline Floats add_product(Floats sum, Floats a, Floats b) { return _mm256_fmadd_ps(a, b, sum); }
inline Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
inline Ints splat(const Code* group) { return _mm256_set1_epi32(word_at(group)); }
inline Ints load(const int8_t* codes) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)codes)); }
inline Ints add(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
inline Ints add_product(Ints sum, Ints a, Ints b) {
  // Left to itself, the compiler puts the additions off, and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(a, b)));
  return sum;
}

#include "layer_loops.h"

}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512vl,avx512vnni")
namespace avx512 {

constexpr size_t kLanes = 16, kTileRows = 8, kTilePanels = 2, kWidePanels = 8, kGroup = 4;
using Floats = __m512;
using Ints = int32_t __attribute__((vector_size(64)));  // With __m512i, the compiler keeps two copies of each sum.
using Code = uint8_t;

inline Floats splat(const float* value) { return _mm512_set1_ps(*value); }
inline Floats load(const float* values) { return _mm512_loadu_ps(values); }
inline Floats add_product(Floats sum, Floats a, Floats b) { return _mm512_fmadd_ps(a, b, sum); }
inline Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
inline Ints splat(const Code* group) { return Ints(_mm512_set1_epi32(word_at(group))); }
inline Ints load(const int8_t* codes) { return Ints(_mm512_loadu_si512(codes)); }
inline Ints add(Ints a, Ints b) { return a + b; }
inline Ints add_product(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

#include "layer_loops.h"

}  // namespace avx512
END_TARGET

#endif

// Where the CPU has wider instructions than a kernel uses, ONNX Runtime is left to use them.
std::vector<const LayerKernels*> runnable() {
  std::vector<const LayerKernels*> found;
#if defined(__x86_64__)
  static const LayerKernels wide{"avx512", avx512::kGroup, avx512::in_fp32, avx512::in_int8};
  static const LayerKernels narrow{"avx2", avx2::kGroup, avx2::in_fp32, avx2::in_int8};
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&wide);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      (!found.empty() || !__builtin_cpu_supports("avx512f")))
    found.push_back(&narrow);
#endif
  return found;
}

const LayerKernels& kernels_named(const std::string& name) {
  for (const LayerKernels* kernels : runnable()) {
    if (kernels->name == name) return *kernels;
  }
  throw std::invalid_argument("this CPU has no layers in " + name);
}

// The order is block, panel, group of inputs, output, input. What lies beyond the matrix is zero.
template <class Weight>
void pack(Layer& layer, const Weight* weights, size_t group) {
  if (!layer.inputs || !layer.outputs) throw std::invalid_argument("a layer needs inputs and outputs");
  const size_t inputs = rounded_up(layer.inputs, group), bytes = layer.panels * kPanelColumns * inputs * sizeof *weights;
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes < kHugePageBytes ? kLineBytes : kHugePageBytes, bytes)) throw std::bad_alloc();
  layer.packed.reset(static_cast<uint8_t*>(memory));
  if (bytes >= kHugePageBytes) madvise(memory, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
  Weight* next = static_cast<Weight*>(memory);
  for (size_t block = 0; block < inputs; block += kBlockDepth) {
    for (size_t column = 0; column < layer.outputs; column += kPanelColumns) {
      for (size_t first = block; first < std::min(block + kBlockDepth, inputs); first += group) {
        for (size_t output = column; output < column + kPanelColumns; ++output) {
          for (size_t input = first; input < first + group; ++input)
            *next++ = output < layer.outputs && input < layer.inputs ? weights[output * layer.inputs + input] : 0;
        }
      }
    }
  }
}

size_t panels_for(size_t outputs) { return rounded_up(outputs, kPanelColumns) / kPanelColumns; }

}  // namespace

std::vector<std::string> layer_instruction_sets() {
  std::vector<std::string> names;
  for (const LayerKernels* kernels : runnable()) names.push_back(kernels->name);
  return names;
}

Layer::Layer(const float* weights, size_t outputs, size_t inputs, const std::string& instruction_set)
    : outputs(outputs), inputs(inputs), panels(panels_for(outputs)), kernels(kernels_named(instruction_set)) {
  pack(*this, weights, 1);
  is_finite = std::all_of(weights, weights + outputs * inputs, [](float weight) { return std::isfinite(weight); });
}

Layer::Layer(const int8_t* codes, size_t outputs, size_t inputs, const std::string& instruction_set,
             const float* scales, const float* sums, const float* bias)
    : outputs(outputs),
      inputs(inputs),
      panels(panels_for(outputs)),
      kernels(kernels_named(instruction_set)),
      scales(scales, scales + outputs),
      sums(sums, sums + outputs),
      bias(bias, bias + outputs) {
  if (inputs > kMostInt8Inputs) throw std::invalid_argument("an int8 layer has too many inputs");
  pack(*this, codes, kernels.group);
}

size_t Layer::scratch_bytes(size_t rows) const {
  if (!scales.empty()) return rows * code_stride(inputs) * sizeof(int16_t);
  return rows * (kSlices * sizeof(Nonzeros) + kMostSparsePanels * kPanelColumns * sizeof(float));
}

void Layer::run(const LayerTask& task) const { (scales.empty() ? kernels.in_fp32 : kernels.in_int8)(*this, task); }

}  // namespace coldrow
