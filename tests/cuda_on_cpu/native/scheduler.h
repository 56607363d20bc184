// What a compiled module and the scheduler know of each other.
#pragma once

namespace emulator {

constexpr int warp_size = 32;
constexpr unsigned all_lanes = 0xffffffffu;

struct Index {
  unsigned x, y, z;
};

// Mirrored by _Description in emulator.py.
struct Kernel {
  void (*call)(void** arguments);
  const char* kinds;  // One letter for each parameter.
  const int* sizes;
  int max_threads;
  char* shared_begin;
  char* shared_end;
};

// The position of the CUDA thread that is running.
extern Index thread_index, block_index, block_size, grid_size;
extern int lane;

// Ends the launch with an error that names the block and the thread.
[[noreturn]] void fail(const char* reason);

// These suspend the calling thread until the others have arrived.
int block_barrier(int line, bool vote);  // Returns the number of true votes.
unsigned ballot(unsigned mask, bool vote);
unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane);
void load_matrices(unsigned* registers, const unsigned* row, bool transposed);
void multiply_fragments(float* c, const unsigned* a, const unsigned* b, int depth, bool bfloat16);

bool is_shared(const void* pointer);

// The rest is for the scheduler's own library. Each lane of a warp instruction leaves a pointer
// to its operands, and the instruction then runs once for all. An absent lane's pointer is null.
using WarpInstruction = void (*)(void* const* operands);
void join_warp(unsigned mask, WarpInstruction instruction, void* operands);

// Mirrored by _Launch in emulator.py.
struct Launch {
  Index grid, block;
  int capability;
  bool reverse, wrong_mma;
};
extern Launch launch;

}  // namespace emulator
