// All that depends on the host's processor: switching stacks, and flushing subnormals.
#pragma once
#include <cstddef>

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call at each switch. This saves only what a callee must preserve.
extern "C" void emulator_switch_stack(void** from, void* to);
asm(R"(
  .text
  .hidden emulator_switch_stack
  .globl emulator_switch_stack
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

struct Fiber {
  void* stack_pointer;
  void prepare(char* stack, size_t size, void (*entry)()) {
    // Six registers to pop, the address to return to, and a null caller that aligns the stack.
    void** frame = reinterpret_cast<void**>(stack + size) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    stack_pointer = frame;
  }
  void switch_to(Fiber& other) { emulator_switch_stack(&stack_pointer, other.stack_pointer); }
};

#else
#include <ucontext.h>

struct Fiber {
  ucontext_t context;
  void prepare(char* stack, size_t size, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = size;
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif

#if defined(__x86_64__)
constexpr unsigned flush_bits = 0x8040;  // MXCSR: flush to zero, denormals are zero.
inline unsigned float_control() { return __builtin_ia32_stmxcsr(); }
inline void set_float_control(unsigned bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
constexpr unsigned flush_bits = 1u << 24;  // FPCR.FZ
inline unsigned float_control() { return __builtin_aarch64_get_fpcr(); }
inline void set_float_control(unsigned bits) { __builtin_aarch64_set_fpcr(bits); }
#else
#error "Add this processor's flush-to-zero control to processor.h."
#endif
