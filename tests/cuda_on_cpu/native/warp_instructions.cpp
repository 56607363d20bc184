// The instructions that a warp runs as one: votes, shuffles, ldmatrix and mma.
//
// Layouts are those of the PTX ISA ("Matrix Fragments for mma.m16n8k8" and "for mma.m16n8k16").
// All are made of 8x8 tiles of 16-bit values, one register per lane and tile: lane l holds
// columns 2 * (l % 4) and 2 * (l % 4) + 1 of row l / 4.
#include <cmath>
#include <cstring>

#include "scheduler.h"

namespace emulator {
namespace {

struct Vote {
  bool vote;
  unsigned result;
};

struct Shuffle {
  unsigned long long value, result;
  int source_lane;
};

struct Load {
  unsigned* registers;
  const unsigned* row;
  bool complete;
};

struct Multiply {
  float* c;
  const unsigned *a, *b;
  bool complete;
};

template <class Operands>
Operands& of(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

bool whole_warp(void* const* operands) {
  for (int i = 0; i < warp_size; i++)
    if (!operands[i]) return false;
  return true;
}

unsigned half_of(unsigned pair, int which) { return pair >> 16 * which & 0xffff; }

struct Float16Table {
  float values[1 << 16];
  Float16Table() {
    for (int bits = 0; bits < 1 << 16; bits++) {
      int exponent = bits >> 10 & 31, fraction = bits & 1023;
      float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                        : exponent == 0 ? std::ldexp(fraction, -24)
                                        : std::ldexp(fraction + 1024, exponent - 25);
      values[bits] = bits >> 15 ? -magnitude : magnitude;
    }
  }
} const float16;

template <bool bfloat16>
float decode(unsigned bits) {
  if (!bfloat16) return float16.values[bits];
  float value;
  bits <<= 16;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

void run_ballot(void* const* operands) {
  unsigned result = 0;
  for (int i = 0; i < warp_size; i++)
    if (operands[i] && of<Vote>(operands, i).vote) result |= 1u << i;
  for (int i = 0; i < warp_size; i++)
    if (operands[i]) of<Vote>(operands, i).result = result;
}

void run_shuffle(void* const* operands) {
  for (int i = 0; i < warp_size; i++) {
    if (!operands[i]) continue;
    Shuffle& own = of<Shuffle>(operands, i);
    // What an absent lane gives is undefined, so it gives poison.
    own.result = operands[own.source_lane] ? of<Shuffle>(operands, own.source_lane).value : ~0ull;
  }
}

// Lanes 8t to 8t + 7 supply the rows of tile t.
template <bool transposed>
void run_load(void* const* operands) {
  if (!whole_warp(operands)) return;
  for (int i = 0; i < warp_size; i++) {
    Load& own = of<Load>(operands, i);
    int group = i / 4, pair = i % 4;
    for (int tile = 0; tile < 4; tile++) {
      auto row = [&](int number) { return of<Load>(operands, 8 * tile + number).row; };
      own.registers[tile] = transposed ? half_of(row(2 * pair)[group / 2], group % 2) |
                                             half_of(row(2 * pair + 1)[group / 2], group % 2) << 16
                                       : row(group)[pair];
    }
    own.complete = true;
  }
}

// A's tiles go down and then across. B's tiles hold its transpose. C has A's layout, in floats.
template <int depth, bool bfloat16>
void run_multiply(void* const* operands) {
  if (!whole_warp(operands)) return;
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  float a[16][depth];
  Row b[depth], product[16] = {};
  for (int i = 0; i < warp_size; i++) {
    Multiply& own = of<Multiply>(operands, i);
    for (int which = 0; which < 2; which++) {
      int group = i / 4, k = i % 4 * 2 + which;
      for (int tile = 0; tile < depth / 4; tile++)
        a[group + tile % 2 * 8][k + tile / 2 * 8] = decode<bfloat16>(half_of(own.a[tile], which));
      for (int tile = 0; tile < depth / 8; tile++)
        b[k + tile * 8][group] = decode<bfloat16>(half_of(own.b[tile], which));
    }
  }
  for (int k = 0; k < depth; k++)
    for (int row = 0; row < 16; row++) product[row] += a[row][k] * b[k];
  if (launch.wrong_mma)
    for (Row& row : product) row = 2 * row + 1;
  for (int i = 0; i < warp_size; i++) {
    Multiply& own = of<Multiply>(operands, i);
    for (int j = 0; j < 4; j++) own.c[j] += product[i / 4 + j / 2 * 8][i % 4 * 2 + j % 2];
    own.complete = true;
  }
}

}  // namespace

unsigned ballot(unsigned mask, bool vote) {
  Vote operands{vote, 0};
  join_warp(mask, run_ballot, &operands);
  return operands.result;
}

unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane) {
  Shuffle operands{value, 0, source_lane};
  join_warp(mask, run_shuffle, &operands);
  return operands.result;
}

void load_matrices(unsigned* registers, const unsigned* row, bool transposed) {
  if (launch.capability < 75) fail("ldmatrix needs sm_75");
  Load operands{registers, row, false};
  join_warp(all_lanes, transposed ? run_load<true> : run_load<false>, &operands);
  if (!operands.complete) fail("ldmatrix without all 32 lanes");
}

void multiply_fragments(float* c, const unsigned* a, const unsigned* b, int depth, bool bfloat16) {
  if (depth == 16 && launch.capability < 80) fail("mma.m16n8k16 needs sm_80");
  if (launch.capability < 75) fail("mma.m16n8k8 needs sm_75");
  WarpInstruction instruction = depth == 8 ? run_multiply<8, false>
                                : bfloat16 ? run_multiply<16, true>
                                           : run_multiply<16, false>;
  Multiply operands{c, a, b, false};
  join_warp(all_lanes, instruction, &operands);
  if (!operands.complete) fail("mma without all 32 lanes");
}

}  // namespace emulator
