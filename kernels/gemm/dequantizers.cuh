// How each format of quantized weights becomes mma's A operand. `ops/gemm/dequantize.py` makes the layouts.
//
// A row is cut into blocks of 128 inputs. Of a block, lane t of a quad dequantizes 16 pairs: pair p is
// inputs 8 p + 2 t and the next. A block's qweight lies lane by lane, and a word holds the first codes of
// its pairs in its low half and the second codes in its high half, so one mask takes out a pair.
// A block may have words of scales, for the groups of inputs that share one.
#pragma once

#include "elementwise/fp8.cuh"

constexpr int QUANT_BLOCK_K = 128;

struct Matrix {
  const char* qweight;           // [rows, row_bytes]
  const uint32_t* scales_zeros;  // [rows, scale_words]
  const void* per_row;           // something more for each row
  const void* tables;            // what several rows share
  int row_bytes, scale_words, blocks;
};

// One block of one row. Its qweight and scales may have been copied to shared memory.
struct Block {
  const Matrix& matrix;
  const char* qweight;
  const uint32_t* scales_zeros;
  int64_t row;
  int index;
};

template <int BITS>
struct PackedCodes {
  static constexpr int BYTES = QUANT_BLOCK_K * BITS / 8, PAIRS = 16 / BITS;
  struct alignas(BITS == 2 ? 8 : 16) Words {
    uint32_t at[BITS];
  } words;

  DEVICE PackedCodes(const Block& block)
      : words(reinterpret_cast<const Words*>(block.qweight)[threadIdx.x % 4]) {}
  DEVICE uint32_t shifted(int p) const { return words.at[p / PAIRS] >> p % PAIRS * BITS; }
  DEVICE uint32_t codes(int p) const { return shifted(p) & ((1 << BITS) - 1) * 0x10001; }
};

template <class T>
struct Plain {
  static constexpr int BYTES = QUANT_BLOCK_K * 2, SCALE_WORDS = 0;
  const uint32_t* words;

  DEVICE Plain(const Block& block)
      : words(reinterpret_cast<const uint32_t*>(block.qweight) + threadIdx.x % 4) {}
  DEVICE uint32_t pair(int p) const { return words[4 * p]; }
};

// scale * (code - zero). A word holds the scale and the zero, both as T. Only the product is rounded.
template <class T, int BITS, int GROUPS>
struct Integers : PackedCodes<BITS> {
  static constexpr int SCALE_WORDS = GROUPS;
  // With this exponent the last bit counts 1, so a code in the low bits is added to the number.
  static constexpr uint32_t BASE = std::is_same_v<T, bf16> ? 0x43004300 : 0x64006400;
  uint32_t scales_zeros[GROUPS];

  DEVICE Integers(const Block& block) : PackedCodes<BITS>(block) {
    for (int i = 0; i < GROUPS; i++) scales_zeros[i] = block.scales_zeros[i];
  }
  template <int MASK>
  DEVICE auto raised(int p, uint32_t base = BASE) const {  // (codes & MASK) ^ base
    uint32_t word;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
        : "=r"(word)
        : "r"(this->shifted(p)), "n"(MASK * 0x10001), "r"(base));
    return as_two<T>(word);
  }
  DEVICE auto minus_zero(int p, uint32_t zeros) const {
    auto zero = as_two<T>(zeros), base = as_two<T>(BASE);
    // bfloat16 has room for seven bits. The eighth turns a 256 into 128, so this starts from code - 128.
    if constexpr (BITS == 8 && std::is_same_v<T, bf16>)
      return __hsub2(__hsub2(raised<0x7f>(p), raised<0x80>(p, 0x43804380)), __hsub2(zero, base));
    else return __hsub2(raised<(1 << BITS) - 1>(p), __hadd2(zero, base));
  }
  DEVICE uint32_t pair(int p) const {
    uint32_t own = scales_zeros[p * GROUPS / 16];
    return as_word(
        __hmul2(minus_zero(p, __byte_perm(own, 0, 0x3232)), as_two<T>(__byte_perm(own, 0, 0x1010))));
  }
};

// Integers whose inputs each name their group. A row names its list of those in `tables`.
template <class T, int BITS>
struct ActOrder : PackedCodes<BITS> {
  static constexpr int SCALE_WORDS = 0;
  const uint32_t* scales_zeros;
  const int2* groups;

  DEVICE ActOrder(const Block& block)
      : PackedCodes<BITS>(block),
        scales_zeros(block.matrix.scales_zeros + block.row * block.matrix.scale_words) {
    int64_t list = static_cast<const int*>(block.matrix.per_row)[block.row];
    groups = static_cast<const int2*>(block.matrix.tables) + (list * block.matrix.blocks + block.index) * 64 +
             threadIdx.x % 4;
  }
  DEVICE float dequantized(int code, int group) const {
    auto [scale, zero] = unpack<T>(scales_zeros[group]);
    return (code - zero) * scale;
  }
  DEVICE uint32_t pair(int p) const {
    int2 group = groups[4 * p];
    return pack<T>(dequantized(this->codes(p) & 0xff, group.x), dequantized(this->codes(p) >> 16, group.y));
  }
};

// FP8 numbers. A block has one float32 scale.
template <class T>
struct Floats : PackedCodes<8> {
  static constexpr int SCALE_WORDS = 1;
  float scale;

  DEVICE Floats(const Block& block)
      : PackedCodes<8>(block), scale(*reinterpret_cast<const float*>(block.scales_zeros)) {}
  DEVICE uint32_t pair(int p) const {
    float2 values = from_fp8(shifted(p));
    return pack<T>(values.x * scale, values.y * scale);
  }
};

// FP8 numbers, with a scale for every 32 inputs. A block's word holds the four, each a biased exponent.
template <class T>
struct Mxfp8 : PackedCodes<8> {
  static constexpr int SCALE_WORDS = 1;
  uint32_t exponents;

  DEVICE Mxfp8(const Block& block) : PackedCodes<8>(block), exponents(*block.scales_zeros) {}
  DEVICE uint32_t pair(int p) const {
    float2 values = from_fp8(shifted(p));
    float scale = __uint_as_float((exponents >> p / 4 * 8 & 0xff) << 23);
    return pack<T>(values.x * scale, values.y * scale);
  }
};

// FP4 (e2m1) numbers, with a scale for every 128 / GROUPS inputs. These GEMMs are bound by the instructions
// that dequantize, so the bits are arranged for the fewest. A shift and a mask put three of a word's pairs
// into bf16's fields. The fourth has the bits left over, and one multiplication moves them all.
// `FP4_BITS` in `ops/gemm/dequantize.py` lists the places.
//
// Moved into T's fields, a number is too small by T's exponent bias. bf16 has the range to mend most of that
// in the scale, and the last 2^32 in the accumulators, which saves a multiplication.
template <class T, int GROUPS>
struct Fp4 : PackedCodes<4> {
  static constexpr bool IS_BF16 = std::is_same_v<T, bf16>;
  static constexpr float OUTPUT_SCALE = IS_BF16 ? 0x1p32f : 1, SCALE_FACTOR = IS_BF16 ? 0x1p94f : 1;
  uint32_t scales[GROUPS / 2];  // of every four groups, one word has the even ones and the next the odd

  using PackedCodes<4>::PackedCodes;
  DEVICE uint32_t pair(int p) const {
    uint32_t word = words.at[p / 4], rotated = __funnelshift_l(word, word, 6);
    uint32_t moved[] = {word, word << 3, rotated, (rotated & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14)};
    uint32_t bits = moved[p % 4] & 0x81c081c0;
    // In fp16 the magnitude lies three bits higher.
    auto values = as_two<T>(IS_BF16 ? bits : bits * (1 | 1 << 3) & 0x8e008e00);
    if (!IS_BF16) values = __hmul2(values, as_two<T>(0x74007400));
    int group = p * GROUPS / 16;
    auto two = as_two<T>(scales[group / 4 * 2 + group % 2]);
    auto scale = group & 2 ? two.y : two.x;
    return as_word(__hmul2(values, {scale, scale}));
  }
};

// A block's word holds four scales, each a biased exponent.
template <class T>
struct Mxfp4 : Fp4<T, 4> {
  static constexpr int SCALE_WORDS = 1;

  DEVICE Mxfp4(const Block& block) : Fp4<T, 4>(block) {
    uint32_t exponents = *block.scales_zeros + (this->IS_BF16 ? 94 * 0x01010101 : 0);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      uint32_t two = (i ? exponents >> 1 : exponents << 7) & 0x7f807f80;  // in bf16
      this->scales[i] = this->IS_BF16 ? two : pack<T>(unpack<bf16>(two).x, unpack<bf16>(two).y);
    }
  }
};

// A block's two words hold eight FP8 scales, and a row has a float32 scale too.
template <class T>
struct Nvfp4 : Fp4<T, 8> {
  static constexpr int SCALE_WORDS = 2;

  DEVICE Nvfp4(const Block& block) : Fp4<T, 8>(block) {
    float global = static_cast<const float*>(block.matrix.per_row)[block.row] * this->SCALE_FACTOR;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 two = from_fp8(block.scales_zeros[i / 2] >> i % 2 * 8);
      this->scales[i] = pack<T>(two.x * global, two.y * global);
    }
  }
};

// Each row has a table of 16 values.
template <class T>
struct Lut : PackedCodes<4> {
  static constexpr int SCALE_WORDS = 0;
  const uint16_t* table;

  DEVICE Lut(const Block& block)
      : PackedCodes<4>(block), table(static_cast<const uint16_t*>(block.matrix.per_row) + block.row * 16) {}
  DEVICE uint32_t pair(int p) const { return table[codes(p) & 15] | uint32_t(table[codes(p) >> 16]) << 16; }
};

// Eight inputs share 16 bits, in order: a code for each of the codebooks, whose vectors are added.
// A row has its scale and the number of its codebooks, as two floats.
template <class T, int CODEBOOKS>
struct Codebook {
  static constexpr int BYTES = QUANT_BLOCK_K / 4, SCALE_WORDS = 0, ENTRIES = 1 << 16 / CODEBOOKS;
  const uint16_t* qweight;
  const uint32_t* codebooks;
  float scale;

  DEVICE Codebook(const Block& block) : qweight(reinterpret_cast<const uint16_t*>(block.qweight)) {
    float2 own = static_cast<const float2*>(block.matrix.per_row)[block.row];
    scale = own.x;
    codebooks = static_cast<const uint32_t*>(block.matrix.tables) + int64_t(own.y) * CODEBOOKS * ENTRIES * 4 +
                threadIdx.x % 4;
  }
  DEVICE uint32_t pair(int p) const {
    float2 sum = unpack<T>(codebooks[qweight[p] % ENTRIES * 4]);
    if constexpr (CODEBOOKS == 2) {
      float2 more = unpack<T>(codebooks[(ENTRIES + qweight[p] / ENTRIES) * 4]);
      sum = {sum.x + more.x, sum.y + more.y};
    }
    return pack<T>(sum.x * scale, sum.y * scale);
  }
};

// Multiplies by the power of two that a dequantizer has left out of its pairs, if any.
template <class Dequantizer, class Sums>
DEVICE void apply_output_scale(Sums& sums) {
  if constexpr (std::is_array_v<Sums>)
    for (auto& sum : sums) apply_output_scale<Dequantizer>(sum);
  else if constexpr (requires { Dequantizer::OUTPUT_SCALE; }) sums *= Dequantizer::OUTPUT_SCALE;
}

// Calls `body` with a null pointer to the dequantizer. `format` is a `QuantFormat` of
// `ops/gemm/dequantize.py`.
template <class T, class Body>
void with_dequantizer(int format, const Matrix& matrix, Body body) {
  int bits = matrix.row_bytes * 8 / QUANT_BLOCK_K / matrix.blocks;
  auto run = [&]<class Dequantizer>(std::type_identity<Dequantizer>) {
    body(static_cast<Dequantizer*>(nullptr));
  };
  using std::type_identity;
  switch (format) {
    case 0:
      return run(type_identity<Plain<T>>{});
    case 1:
      return with_constant<2, 4, 8>(bits, [&](auto b) {
        constexpr int BITS = b;
        matrix.scale_words == matrix.blocks ? run(type_identity<Integers<T, BITS, 1>>{})
                                            : run(type_identity<Integers<T, BITS, 4>>{});
      });
    case 2:
      return bits == 4 ? run(type_identity<ActOrder<T, 4>>{}) : run(type_identity<ActOrder<T, 8>>{});
    case 3:
      return run(type_identity<Floats<T>>{});
    case 4:
      return run(type_identity<Lut<T>>{});
    case 5:
      return run(type_identity<Codebook<T, 1>>{});
    case 6:
      return run(type_identity<Codebook<T, 2>>{});
    case 7:
      return run(type_identity<Mxfp4<T>>{});
    case 8:
      return run(type_identity<Nvfp4<T>>{});
    default:
      return run(type_identity<Mxfp8<T>>{});
  }
}

inline Matrix matrix_of(Tensor qweight, OptionalTensor scales_zeros, OptionalTensor per_row,
                        OptionalTensor tables, int inputs) {
  auto row_bytes = [](Tensor tensor) {
    return int(tensor.numel() / tensor.size(0) * tensor.dtype().bits / 8);
  };
  REQUIRE(qweight.is_contiguous() && inputs % 8 == 0);
  return {data<char>(qweight),
          data<uint32_t>(scales_zeros),
          data(per_row),
          data(tables),
          row_bytes(qweight),
          scales_zeros.has_value() ? row_bytes(scales_zeros.value()) / 4 : 0,
          ceil_div(inputs, QUANT_BLOCK_K)};
}
