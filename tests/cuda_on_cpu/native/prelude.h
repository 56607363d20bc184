// Makes g++ accept CUDA source. It is precompiled, and comes before every module.
//
// NVIDIA's half headers are read here, while __CUDA_ARCH__ is still undefined, so they choose
// their host code. A module defines __CUDA_ARCH__ afterward, and their guards skip its #include.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#include <type_traits>
#include <utility>

#include "scheduler.h"

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
constexpr int warpSize = emulator::warp_size;

#include "intrinsics.h"
#include "collectives.h"

// A module's only uninitialized statics are its shared arrays, so the linker's bounds of .bss
// are those of shared memory. (GCC ignores a section attribute inside a template.)
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace emulator {

template <class T>
constexpr char kind = std::is_pointer_v<T>          ? 'P'
                      : std::is_same_v<T, bool>     ? 'b'
                      : std::is_floating_point_v<T> ? 'f'
                      : std::is_unsigned_v<T>       ? 'u'
                      : std::is_integral_v<T>       ? 'i'
                                                    : 'V';

template <auto function, class Type = decltype(function)>
struct Entry;

template <auto function, class... Parameters>
struct Entry<function, void (*)(Parameters...)> {
  static constexpr char kinds[] = {kind<Parameters>..., 0};
  static constexpr int sizes[] = {sizeof(Parameters)..., 0};

  template <size_t... positions>
  static void unpack(void** arguments, std::index_sequence<positions...>) {
    function(*static_cast<Parameters*>(arguments[positions])...);
  }
  static void call(void** arguments) {
    unpack(arguments, std::index_sequence_for<Parameters...>{});
  }
  // Takes the arguments of __launch_bounds__.
  static constexpr Kernel describe(int max_threads = 1024, int = 0, int = 0) {
    return {call, kinds, sizes, max_threads, __bss_start, _end};
  }
};

}  // namespace emulator

#define EMULATOR_EXPORT(name, ...)                                                          \
  extern "C" __attribute__((externally_visible)) const emulator::Kernel emulator_kernel_##name = \
      emulator::Entry<name>::describe(__VA_ARGS__);

// NVRTC has no C library, so CUDA source is free to define these names.
#define int8_t device_int8_t
#define int64_t device_int64_t
#define uint64_t device_uint64_t
#define intptr_t device_intptr_t
#define uintptr_t device_uintptr_t
#define index device_index
#define random device_random
#define select device_select
