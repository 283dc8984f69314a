// How each format of packed weights becomes mma's operands. `ops/packed.py` makes the layouts.
//
// A row is cut into blocks of 128 inputs. Of a block, lane t of a quad decodes 16 pairs: pair p is
// inputs 8 p + 2 t and the next. A block's codes lie lane by lane, and a word holds the first codes of
// its pairs in its low half and the second codes in its high half, so one mask takes out a pair.
// A block may have side words, one for each group of inputs that shares a scale.
#pragma once

#include "elementwise/fp8.cuh"

constexpr int BLOCK_INPUTS = 128;

struct Matrix {
  const char* codes;     // [rows, row_bytes]
  const uint32_t* side;  // [rows, side_words]
  const void* of_rows;   // something more for each row
  const void* tables;    // what several rows share
  int row_bytes, side_words, blocks;
};

// One block of one row. Its codes and side words may have been copied to shared memory.
struct Block {
  const Matrix& matrix;
  const char* codes;
  const uint32_t* side;
  int64_t row;
  int index;
};

template <int BITS>
struct Codes {
  static constexpr int BYTES = BLOCK_INPUTS * BITS / 8, PAIRS = 16 / BITS;
  struct alignas(BITS == 2 ? 8 : 16) Words {
    uint32_t at[BITS];
  } words;

  DEVICE Codes(const Block& block) : words(reinterpret_cast<const Words*>(block.codes)[threadIdx.x % 4]) {}
  DEVICE uint32_t shifted(int p) const { return words.at[p / PAIRS] >> p % PAIRS * BITS; }
  DEVICE uint32_t codes(int p) const { return shifted(p) & ((1 << BITS) - 1) * 0x10001; }
};

template <class T>
struct Plain {
  static constexpr int BYTES = BLOCK_INPUTS * 2, SIDE_WORDS = 0;
  const uint32_t* words;

  DEVICE Plain(const Block& block)
      : words(reinterpret_cast<const uint32_t*>(block.codes) + threadIdx.x % 4) {}
  DEVICE uint32_t pair(int p) const { return words[4 * p]; }
};

// scale * (code - zero). A side word is the scale and the zero, both as T.
template <class T>
DEVICE float dequantized(int code, uint32_t side) {
  auto [scale, zero] = unpack<T>(side);
  return (code - zero) * scale;
}

template <class T, int BITS, int GROUPS>
struct Integers : Codes<BITS> {
  static constexpr int SIDE_WORDS = GROUPS;
  // With this exponent the last bit counts 1, so a code in the low bits is added to the number.
  static constexpr uint32_t BASE = std::is_same_v<T, bf16> ? 0x43004300 : 0x64006400;
  uint32_t side[GROUPS];

  DEVICE Integers(const Block& block) : Codes<BITS>(block) {
    for (int i = 0; i < GROUPS; i++) side[i] = block.side[i];
  }
  DEVICE uint32_t pair(int p) const {
    uint32_t own = side[p * GROUPS / 16], raised;
    if constexpr (BITS == 8)
      return pack<T>(dequantized<T>(this->codes(p) & 0xff, own), dequantized<T>(this->codes(p) >> 16, own));
    asm("lop3.b32 %0, %1, %2, %3, 0xea;"
        : "=r"(raised)
        : "r"(this->shifted(p)), "n"(((1 << BITS) - 1) * 0x10001), "r"(BASE));
    auto zero = __hadd2(as_two<T>(__byte_perm(own, 0, 0x3232)), as_two<T>(BASE));
    return as_word(__hmul2(__hsub2(as_two<T>(raised), zero), as_two<T>(__byte_perm(own, 0, 0x1010))));
  }
};

// Integers whose inputs each name their group. A row names its list of those in `tables`.
template <class T, int BITS>
struct Scattered : Codes<BITS> {
  static constexpr int SIDE_WORDS = 0;
  const uint32_t* side;
  const int2* groups;

  DEVICE Scattered(const Block& block)
      : Codes<BITS>(block), side(block.matrix.side + block.row * block.matrix.side_words) {
    int64_t list = static_cast<const int*>(block.matrix.of_rows)[block.row];
    groups = static_cast<const int2*>(block.matrix.tables) + (list * block.matrix.blocks + block.index) * 64 +
             threadIdx.x % 4;
  }
  DEVICE uint32_t pair(int p) const {
    int2 group = groups[4 * p];
    return pack<T>(dequantized<T>(this->codes(p) & 0xff, side[group.x]),
                   dequantized<T>(this->codes(p) >> 16, side[group.y]));
  }
};

// FP8 numbers. The side word is a float32 scale.
template <class T>
struct Floats : Codes<8> {
  static constexpr int SIDE_WORDS = 1;
  float scale;

  DEVICE Floats(const Block& block) : Codes<8>(block), scale(*reinterpret_cast<const float*>(block.side)) {}
  DEVICE uint32_t pair(int p) const {
    float2 values = from_fp8(shifted(p));
    return pack<T>(values.x * scale, values.y * scale);
  }
};

// Each row has a table of 16 values.
template <class T>
struct LookedUp : Codes<4> {
  static constexpr int SIDE_WORDS = 0;
  const uint16_t* table;

  DEVICE LookedUp(const Block& block)
      : Codes<4>(block), table(static_cast<const uint16_t*>(block.matrix.of_rows) + block.row * 16) {}
  DEVICE uint32_t pair(int p) const { return table[codes(p) & 15] | uint32_t(table[codes(p) >> 16]) << 16; }
};

// Eight inputs share 16 bits, in order: a code for each of the books, whose vectors are added.
// A row has its scale and the number of its books, as two floats.
template <class T, int BOOKS>
struct Booked {
  static constexpr int BYTES = BLOCK_INPUTS / 4, SIDE_WORDS = 0, ENTRIES = 1 << 16 / BOOKS;
  const uint16_t* codes;
  const uint32_t* books;
  float scale;

  DEVICE Booked(const Block& block) : codes(reinterpret_cast<const uint16_t*>(block.codes)) {
    float2 own = static_cast<const float2*>(block.matrix.of_rows)[block.row];
    scale = own.x;
    books = static_cast<const uint32_t*>(block.matrix.tables) + int64_t(own.y) * BOOKS * ENTRIES * 4 +
            threadIdx.x % 4;
  }
  DEVICE uint32_t pair(int p) const {
    float2 sum = unpack<T>(books[codes[p] % ENTRIES * 4]);
    if constexpr (BOOKS == 2) {
      float2 more = unpack<T>(books[(ENTRIES + codes[p] / ENTRIES) * 4]);
      sum = {sum.x + more.x, sum.y + more.y};
    }
    return pack<T>(sum.x * scale, sum.y * scale);
  }
};

// Calls `body` with a null pointer to the decoder. The numbers are those of `Coding` in `ops/packed.py`.
template <class T, class Body>
void with_decoder(int coding, const Matrix& matrix, Body body) {
  int bits = matrix.row_bytes * 8 / BLOCK_INPUTS / matrix.blocks;
  auto run = [&]<class Decoder>(std::type_identity<Decoder>) { body(static_cast<Decoder*>(nullptr)); };
  using std::type_identity;
  switch (coding) {
    case 0:
      return run(type_identity<Plain<T>>{});
    case 1:
      return with_constant<2, 4, 8>(bits, [&](auto b) {
        constexpr int BITS = b;
        matrix.side_words == matrix.blocks ? run(type_identity<Integers<T, BITS, 1>>{})
                                           : run(type_identity<Integers<T, BITS, 4>>{});
      });
    case 2:
      return bits == 4 ? run(type_identity<Scattered<T, 4>>{}) : run(type_identity<Scattered<T, 8>>{});
    case 3:
      return run(type_identity<Floats<T>>{});
    case 4:
      return run(type_identity<LookedUp<T>>{});
    case 5:
      return run(type_identity<Booked<T, 1>>{});
    default:
      return run(type_identity<Booked<T, 2>>{});
  }
}

inline Matrix matrix_of(Tensor codes, OptionalTensor side, OptionalTensor of_rows, OptionalTensor tables,
                        int inputs) {
  auto row_bytes = [](Tensor tensor) {
    return int(tensor.numel() / tensor.size(0) * tensor.dtype().bits / 8);
  };
  REQUIRE(codes.is_contiguous() && inputs % 8 == 0);
  return {data<char>(codes),
          data<uint32_t>(side),
          data(of_rows),
          data(tables),
          row_bytes(codes),
          side.has_value() ? row_bytes(side.value()) / 4 : 0,
          ceil_div(inputs, BLOCK_INPUTS)};
}
