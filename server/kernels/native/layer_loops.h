// The loops of a linear layer. layer.cpp includes them once for each instruction set, after that set's operations.

constexpr size_t kPanelVectors = kPanelColumns / kLanes;

template <class Vector>
inline void put(float* place, Vector sum, bool adds) {
  if (adds) {
    Vector before;
    std::memcpy(&before, place, sizeof before);
    sum = add(before, sum);
  }
  std::memcpy(place, &sum, sizeof sum);
}

// One block of a product. In int8, `out` holds whole numbers until the last block is done.
template <class Input, class Weight>
struct Block {
  static constexpr size_t kStep = sizeof(Weight) == 1 ? kGroup : 1;
  static constexpr size_t kStepBytes = kStep * kPanelColumns * sizeof(Weight);

  const Input* in;
  const Weight* weights;
  float* out;
  size_t in_stride, out_stride, depth;
  bool adds;

  // A tile is the sums that fit in registers. At each step it asks for `pace` more bytes of each panel at `ahead`.
  template <size_t kRows, size_t kPanels>
  __attribute__((noinline)) void tile(size_t row, size_t panel, const char* ahead, size_t pace) const {
    using Vector = decltype(load(weights));
    constexpr size_t kVectors = kPanels * kPanelVectors;
    const size_t panel_size = depth * kPanelColumns, stride = in_stride;
    const Weight* next = weights + panel * panel_size;
    const Input* inputs = in + row * stride;
    Vector sums[kRows][kVectors];
    UNROLLED for (size_t r = 0; r < kRows; ++r) {
      UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = Vector{};
    }
    const Input* const end = inputs + depth;
    do {
      Vector columns[kVectors];
      UNROLLED for (size_t v = 0; v < kVectors; ++v)
        columns[v] = load(next + v / kPanelVectors * panel_size + v % kPanelVectors * kLanes * kStep);
      UNROLLED for (size_t p = 0; p < kPanels; ++p) __builtin_prefetch(ahead + p * panel_size * sizeof *next, 0, 2);
      UNROLLED for (size_t r = 0; r < kRows; ++r) {
        const Vector input = splat(inputs + r * stride);
        UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = add_product(sums[r][v], input, columns[v]);
      }
      next += kStep * kPanelColumns, inputs += kStep, ahead += pace;
    } while (inputs < end);
    float* const first = out + row * out_stride + panel * kPanelColumns;
    const size_t across = out_stride;
    const bool is_later = adds;
    UNROLLED for (size_t r = 0; r < kRows; ++r) {
      UNROLLED for (size_t v = 0; v < kVectors; ++v) put(first + r * across + v * kLanes, sums[r][v], is_later);
    }
  }

  template <size_t kPanels, size_t kRows>
  void tile_of(size_t rows, size_t row, size_t panel, const char* ahead, size_t pace) const {
    if (rows == kRows) return tile<kRows, kPanels>(row, panel, ahead, pace);
    if constexpr (kRows > 1) tile_of<kPanels, kRows - 1>(rows, row, panel, ahead, pace);
  }

  // The rows are divided evenly among tiles, which between them fetch the panels that come next.
  template <size_t kPanels, size_t kMostRows>
  size_t sweep(size_t rows, size_t panel, size_t panels) const {
    const size_t tiles = (rows + kMostRows - 1) / kMostRows, pace = (kStepBytes + tiles - 1) / tiles;
    const size_t height = rows / tiles, taller = rows % tiles;
    for (; panel + kPanels <= panels; panel += kPanels) {
      const char* ahead = reinterpret_cast<const char*>(weights + (panel + kPanels) * depth * kPanelColumns);
      for (size_t number = 0, row = 0; number < tiles; ++number) {
        const size_t count = height + (number < taller);
        tile_of<kPanels, kMostRows>(count, row, panel, ahead, pace);
        row += count, ahead += pace * (depth / kStep);
      }
    }
    return panel;
  }

  // Few rows take more panels at once, as a sum has to wait for the one before it.
  void multiply(size_t rows, size_t panel, size_t panels) const {
    if (rows == 1) panel = sweep<kWidePanels, 1>(rows, panel, panels);
    if (rows <= 2) panel = sweep<kWidePanels / 2, 2>(rows, panel, panels);
    panel = sweep<kTilePanels, kTileRows>(rows, panel, panels);
    sweep<1, kTileRows>(rows, panel, panels);
  }
};

using FloatBlock = Block<float, float>;

// After a ReLU, half of a row or more is zero. Leaving those products out changes no bit of a sum.
class SparseBlock {
 public:
  SparseBlock(const FloatBlock& block, size_t rows, void* scratch)
      : block_(block),
        rows_(rows),
        partial_(static_cast<float*>(scratch)),
        nonzeros_(reinterpret_cast<Nonzeros*>(partial_ + rows * kColumns)) {}

  // Returns the number of panels that it has done, which is none if too few inputs are zero.
  size_t multiply(size_t panels) {
    if (rows_ > 1 && rows_ < kFewestRows) return 0;
    if (panels < kWidePanels || block_.depth % 8 || block_.depth <= (kSlices - 1) * kSliceDepth) return 0;
    for (size_t row = 0, total = 0; row < rows_; ++row) {
      for (size_t slice = 0; slice < kSlices; ++slice) total += gather(row, slice);
      if (total > (row + 1) * kMostNonzeros + kBlockDepth / 8) return 0;
    }
    const size_t panel_size = block_.depth * kPanelColumns;
    const size_t lines = rows_ > 1 ? kWidePanels * block_.depth / (kSlices * rows_) + 1 : 0;
    size_t panel = 0;
    for (; panel + kWidePanels <= panels; panel += kWidePanels) {
      const float *weights = block_.weights + panel * panel_size, *ahead = weights + kWidePanels * panel_size;
      for (size_t slice = 0; slice < kSlices; ++slice) {
        for (size_t row = 0; row < rows_; ++row) {
          for (size_t line = 0; line < lines; ++line, ahead += kLineBytes / 4) __builtin_prefetch(ahead, 0, 2);
          add_row(row, slice, weights, block_.out + row * block_.out_stride + panel * kPanelColumns);
        }
      }
    }
    return panel;
  }

 private:
  static constexpr size_t kVectors = kWidePanels * kPanelVectors, kColumns = kWidePanels * kPanelColumns;
  static constexpr size_t kMostNonzeros = kBlockDepth * 5 / 8;  // With more, whole tiles are faster.
  static constexpr size_t kFewestRows = 32;  // Fewer wait for the weights, which whole tiles fetch more evenly.

  size_t gather(size_t row, size_t slice) {
    Nonzeros& found = nonzeros_[slice * rows_ + row];
    const float* const inputs = block_.in + row * block_.in_stride;
    size_t count = 0;
    for (size_t k = slice * kSliceDepth, end = std::min(k + kSliceDepth, block_.depth); k < end; k += 8) {
      const __m256 values = _mm256_loadu_ps(inputs + k);
      const int mask = _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_NEQ_UQ));
      const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetLanes[mask]));
      const __m256i places = _mm256_slli_epi32(_mm256_add_epi32(lanes, _mm256_set1_epi32(k)), 4);
      static_assert(kPanelColumns == 1 << 4);
      _mm256_storeu_ps(found.values + count, _mm256_permutevar8x32_ps(values, lanes));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(found.places + count), places);
      count += __builtin_popcount(mask);
    }
    return counts_[slice][row] = count;
  }

  void add_row(size_t row, size_t slice, const float* weights, float* out) const {
    const Nonzeros& found = nonzeros_[slice * rows_ + row];
    const size_t panel_size = block_.depth * kPanelColumns, count = counts_[slice][row];
    float* const partial = partial_ + row * kColumns;
    Floats sums[kVectors];
    UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[v] = slice ? load(partial + v * kLanes) : Floats{};
    for (size_t n = 0; n < count; ++n) {
      const Floats input = splat(found.values + n);
      const float* const chosen = weights + found.places[n];
      UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        const Floats column = load(chosen + v / kPanelVectors * panel_size + v % kPanelVectors * kLanes);
        sums[v] = add_product(sums[v], input, column);
      }
    }
    const bool is_last = slice == kSlices - 1, adds = is_last && block_.adds;
    UNROLLED for (size_t v = 0; v < kVectors; ++v) put((is_last ? out : partial) + v * kLanes, sums[v], adds);
  }

  const FloatBlock& block_;
  const size_t rows_;
  float* const partial_;
  Nonzeros* const nonzeros_;
  uint8_t counts_[kSlices][kMostLayerRows];
};

inline void finish_row(const LayerTask& task, size_t row, size_t outputs) {
  float* __restrict const out = task.out + row * task.out_stride;
  for (const Finish& finish : task.finishes) {
    const float* __restrict const operand = finish.operand + row * finish.stride;
    if (finish.kind == Finish::add) {
      for (size_t n = 0; n < outputs; ++n) out[n] += operand[n];
    } else if (finish.kind == Finish::multiply) {
      for (size_t n = 0; n < outputs; ++n) out[n] *= operand[n];
    } else {
      for (size_t n = 0; n < outputs; ++n) out[n] = out[n] < 0 ? 0 : out[n];
    }
  }
}

void in_fp32(const Layer& layer, const LayerTask& task) {
  const float* const weights = reinterpret_cast<const float*>(layer.packed.get());
  for (size_t first = 0; first < layer.inputs; first += kBlockDepth) {
    const FloatBlock block{task.in + first, weights + first * layer.panels * kPanelColumns, task.out,
                           task.in_stride,  task.out_stride, std::min(kBlockDepth, layer.inputs - first),
                           first > 0};
    const size_t done = layer.is_finite ? SparseBlock(block, task.rows, task.scratch).multiply(layer.panels) : 0;
    block.multiply(task.rows, done, layer.panels);
  }
  for (size_t row = 0; row < task.rows; ++row) finish_row(task, row, layer.outputs);
}

struct Levels {
  float low, step;
};

// A row with a value that is not finite gets a step of NaN, and so gives NaN.
inline Levels quantize(const float* values, size_t count, Code* __restrict codes) {
  Floats lows = splat(values), highs = lows, zeros{};
  size_t k = 0;
  for (; k + kLanes <= count; k += kLanes) {
    const Floats some = load(values + k);
    lows = some < lows ? some : lows, highs = some > highs ? some : highs, zeros += some - some;
  }
  float low = values[0], high = low, zero = 0;
  for (size_t lane = 0; lane < kLanes; ++lane)
    low = std::min<float>(low, lows[lane]), high = std::max<float>(high, highs[lane]), zero += zeros[lane];
  for (; k < count; ++k) low = std::min(low, values[k]), high = std::max(high, values[k]), zero += values[k] - values[k];
  const float step = std::max((high - low) / kCodeRange, kLeastStep);
  const size_t quantized = std::isfinite(step + zero) ? count : 0;
  constexpr float kWhole = 1 << 23;  // A float of this size has no fraction.
  for (k = 0; k < quantized; ++k) codes[k] = int32_t((values[k] - low) / step + kWhole - kWhole);
  std::fill(codes + quantized, codes + rounded_up(count, kGroup), 0);
  return {low, quantized ? step : NAN};
}

void in_int8(const Layer& layer, const LayerTask& task) {
  Code* const codes = static_cast<Code*>(task.scratch);
  const size_t stride = code_stride(layer.inputs), inputs = rounded_up(layer.inputs, kGroup);
  Levels levels[kMostLayerRows];
  for (size_t row = 0; row < task.rows; ++row)
    levels[row] = quantize(task.in + row * task.in_stride, layer.inputs, codes + row * stride);
  const int8_t* const weights = reinterpret_cast<const int8_t*>(layer.packed.get());
  for (size_t first = 0; first < inputs; first += kBlockDepth) {
    const Block<Code, int8_t> block{codes + first, weights + first * layer.panels * kPanelColumns, task.out,
                                    stride,        task.out_stride, std::min(kBlockDepth, inputs - first),
                                    first > 0};
    block.multiply(task.rows, 0, layer.panels);
  }
  const float *scales = layer.scales.data(), *sums = layer.sums.data(), *bias = layer.bias.data();
  for (size_t row = 0; row < task.rows; ++row) {
    float* __restrict const out = task.out + row * task.out_stride;
    const auto [low, step] = levels[row];
    for (size_t n = 0, outputs = layer.outputs; n < outputs; ++n) {
      int32_t product;
      std::memcpy(&product, out + n, sizeof product);
      out[n] = float(product) * scales[n] * step + (low * sums[n] + bias[n]);
    }
    finish_row(task, row, layer.outputs);
  }
}
