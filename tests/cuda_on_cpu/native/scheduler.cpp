// Runs a grid one block after another, with a fiber for each CUDA thread that has to wait.
//
// The order is as unkind as CUDA allows: a thread runs until it must wait, and a warp runs until
// it reaches a block barrier, before the next one starts. Code that lacks a barrier therefore
// reads stale or poisoned shared memory every time, instead of now and then.
#include "scheduler.h"

#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>

#include "processor.h"

namespace emulator {

Index thread_index, block_index, block_size, grid_size;
int lane;
Launch launch;

namespace {

constexpr int max_threads = 1024;
constexpr size_t stack_size = 128 << 10;

enum class State { unstarted, ready, at_warp_instruction, at_barrier, exited };

struct Thread {
  Fiber fiber;
  State state;
  Index index;
  int barrier_line;
  unsigned mask;
  WarpInstruction instruction;
  void* operands;
};

Thread threads[max_threads];
int thread_count, current;
Fiber scheduler;
char* stacks;
const Kernel* kernel;
void** arguments;
bool block_has_waited;
int votes_cast, votes_counted;
char error[400];

int in_order(int position, int count) { return launch.reverse ? count - 1 - position : position; }

void enter(int thread) {
  current = thread;
  thread_index = threads[thread].index;
  lane = thread % warp_size;
}

// Goes straight to the warp's next lane where it can, which halves the number of switches.
void suspend(State state) {
  Thread& own = threads[current];
  own.state = state;
  int next = current + (launch.reverse ? -1 : 1);
  bool same_warp = next >= 0 && next < thread_count && next / warp_size == current / warp_size;
  bool direct = same_warp && threads[next].state == State::ready && !*error;
  if (direct) enter(next);
  own.fiber.switch_to(direct ? threads[next].fiber : scheduler);
}

void record_error(const char* reason) {
  snprintf(error, sizeof error, "%s, in block (%u, %u, %u), thread (%u, %u, %u)", reason,
           block_index.x, block_index.y, block_index.z, thread_index.x, thread_index.y,
           thread_index.z);
}

// Until some thread of the block waits, each finished thread hands its stack to the next. A
// kernel with no barrier or warp instruction thus runs as a plain loop.
void run_threads() {
  for (;;) {
    kernel->call(arguments);
    int next = current + (launch.reverse ? -1 : 1);
    if (block_has_waited || next < 0 || next == thread_count) break;
    threads[current].state = State::exited;
    enter(next);
  }
  suspend(State::exited);
}

void resume(int thread) {
  if (threads[thread].state == State::unstarted) {
    // Stacks at equal offsets would all compete for the same cache sets.
    size_t stagger = thread % 64 * 64;
    threads[thread].fiber.prepare(stacks + thread * stack_size, stack_size - stagger, run_threads);
  }
  enter(thread);
  scheduler.switch_to(threads[thread].fiber);
}

// Runs the instruction at which `leader` waits, if all the live lanes of its mask wait there too.
bool try_instruction(Thread* warp, int width, const Thread& leader) {
  void* operands[warp_size] = {};
  for (int i = 0; i < width; i++) {
    if (!(leader.mask >> i & 1) || warp[i].state == State::exited) continue;
    if (warp[i].state != State::at_warp_instruction || warp[i].mask != leader.mask ||
        warp[i].instruction != leader.instruction)
      return false;
    operands[i] = warp[i].operands;
  }
  leader.instruction(operands);
  for (int i = 0; i < width; i++)
    if (operands[i]) warp[i].state = State::ready;
  return true;
}

void run_warp(int first) {
  Thread* warp = threads + first;
  int width = std::min(warp_size, thread_count - first);
  for (;;) {
    for (int position = 0; position < width; position++) {
      int i = in_order(position, width);
      if (warp[i].state == State::unstarted || warp[i].state == State::ready) resume(first + i);
      if (*error) return;
    }
    bool waiting = false, progressed = false;
    for (int i = 0; i < width; i++) {
      if (warp[i].state != State::at_warp_instruction) continue;
      waiting = true;
      progressed |= try_instruction(warp, width, warp[i]);
    }
    if (!waiting) return;
    if (!progressed) return record_error("a warp instruction that some lanes never reach");
  }
}

void run_block() {
  block_has_waited = false;
  for (int i = 0; i < thread_count; i++) threads[i].state = State::unstarted;
  int warp_count = (thread_count + warp_size - 1) / warp_size;
  for (;;) {
    votes_cast = 0;
    for (int position = 0; position < warp_count; position++) {
      run_warp(in_order(position, warp_count) * warp_size);
      if (*error || !block_has_waited) return;
    }
    for (int i = 0; i < thread_count; i++) {
      bool together = threads[i].state == threads[0].state &&
                      (threads[i].state == State::exited ||
                       threads[i].barrier_line == threads[0].barrier_line);
      if (together) continue;
      enter(i);
      return record_error("a __syncthreads that some threads never reach");
    }
    if (threads[0].state == State::exited) return;
    votes_counted = votes_cast;
    for (int i = 0; i < thread_count; i++) threads[i].state = State::ready;
  }
}

// All ones is NaN in every float format. This isn't memset, because ASan would intercept that
// and object to the red zones between the arrays.
void poison_shared_memory() {
  for (char *byte = kernel->shared_begin, *end = kernel->shared_end; byte < end; byte++) *byte = -1;
}

// Turns a kernel's crash into an error of the launch, for as long as it lives.
class FaultHandlers {
  static constexpr int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  static constexpr int count = sizeof signals / sizeof *signals;
  static inline struct sigaction previous[count];

  static void restore() {
    for (int i = 0; i < count; i++) sigaction(signals[i], &previous[i], nullptr);
  }

  static void handle(int signal) {
    size_t offset = uintptr_t(__builtin_frame_address(0)) - uintptr_t(stacks);
    // Not a kernel's fault: on return it strikes again, and reaches its rightful handler.
    if (offset >= max_threads * stack_size) return restore();
    if (signal == SIGFPE) fail("an integer division by zero");
    // The compiler's alignment check traps.
    fail(signal == SIGILL || signal == SIGTRAP ? "a misaligned address" : "an illegal address");
  }

 public:
  FaultHandlers() {
    struct sigaction action = {};
    action.sa_handler = handle;
    action.sa_flags = SA_NODEFER;  // The handler never returns, so nothing would unblock it.
    for (int i = 0; i < count; i++) sigaction(signals[i], &action, &previous[i]);
  }
  ~FaultHandlers() { restore(); }
};

Index unravel(size_t position, Index size) {
  return {unsigned(position % size.x), unsigned(position / size.x % size.y),
          unsigned(position / size.x / size.y)};
}

}  // namespace

void fail(const char* reason) {
  record_error(reason);
  suspend(State::exited);
  __builtin_unreachable();
}

int block_barrier(int line, bool vote) {
  block_has_waited = true;
  threads[current].barrier_line = line;
  votes_cast += vote;
  suspend(State::at_barrier);
  return votes_counted;
}

void join_warp(unsigned mask, WarpInstruction instruction, void* operands) {
  if (!(mask >> lane & 1)) fail("a warp instruction whose mask leaves out the calling lane");
  block_has_waited = true;
  threads[current].mask = mask;
  threads[current].instruction = instruction;
  threads[current].operands = operands;
  suspend(State::at_warp_instruction);
}

bool is_shared(const void* pointer) {
  return pointer >= kernel->shared_begin && pointer < kernel->shared_end;
}

// Returns null, or what went wrong. The caller has checked the dimensions.
extern "C" const char* emulator_launch(const Kernel* function, const Launch* settings,
                                       void** values) {
  if (!stacks) {
    void* memory = mmap(nullptr, max_threads * stack_size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return "no memory for the threads' stacks";
    stacks = static_cast<char*>(memory);
  }
  kernel = function;
  arguments = values;
  launch = *settings;
  grid_size = launch.grid;
  block_size = launch.block;
  thread_count = block_size.x * block_size.y * block_size.z;
  for (int i = 0; i < thread_count; i++) threads[i].index = unravel(i, block_size);
  *error = 0;

  FaultHandlers handlers;
  unsigned host_control = float_control();
  set_float_control(host_control | flush_bits);  // CuPy always compiles with -ftz=true.
  // Shared memory is that of the whole module, and a map should not pay for the GEMMs beside it.
  bool cheap_to_poison = kernel->shared_end - kernel->shared_begin <= 16 << 10;
  size_t block_count = size_t(grid_size.x) * grid_size.y * grid_size.z;
  for (size_t i = 0; i < block_count && !*error; i++) {
    block_index = unravel(launch.reverse ? block_count - 1 - i : i, grid_size);
    if (i == 0 || block_has_waited || cheap_to_poison) poison_shared_memory();
    run_block();
  }
  set_float_control(host_control);
  return *error ? error : nullptr;
}

}  // namespace emulator
