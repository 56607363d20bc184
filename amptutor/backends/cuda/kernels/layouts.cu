// How a product finds its operands. Each is a batch of matrices, made of lines that are
// contiguous in memory. `locate` gives an element's offset, or ZERO for one that is not stored.
// So a convolution is a matrix product that never builds its matrices: an implicit GEMM.

constexpr long long ZERO = -1;

struct Dense {
  long long batch_stride, line_stride;

  __device__ long long locate(unsigned batch, unsigned line, unsigned position) const {
    return batch * batch_stride + line * line_stride + position;
  }
};

// One spatial axis of a convolution.
struct Axis {
  Divisor in_length, out_length, taps, stride;
  unsigned padding, dilation;

  // The input coordinate under a tap. In the padding it wraps or exceeds `in_length`.
  __device__ unsigned input(unsigned output, unsigned tap) const {
    return output * stride.value + tap * dilation - padding;
  }

  // The output coordinate that read `input` with this tap; at least `out_length` if none did.
  __device__ unsigned output(unsigned input, unsigned tap) const {
    unsigned start = input + padding - tap * dilation;
    const bool is_inside = int(start) >= 0;
    return peel(start, stride) == 0 && is_inside ? start : ~0u;
  }
};

// The image, with a line for each pixel of the result: the patch under the filter, by tap and
// then by channel. The batch is the group.
struct Patches {
  Axis vertical, horizontal;
  Divisor group_channels;
  unsigned channels;

  __device__ long long locate(unsigned group, unsigned pixel, unsigned position) const {
    const unsigned channel = peel(position, group_channels) + group * group_channels.value;
    const unsigned column = peel(pixel, horizontal.out_length);
    const unsigned row = peel(pixel, vertical.out_length);
    const unsigned x = horizontal.input(column, peel(position, horizontal.taps));
    const unsigned y = vertical.input(row, position);
    const unsigned height = vertical.in_length.value, width = horizontal.in_length.value;
    if (y >= height || x >= width) return ZERO;
    return (long long)((pixel * height + y) * width + x) * channels + channel;
  }
};

// The result's gradient, with a line for each pixel of the image: the results that it went
// into, by tap and then by channel.
struct Readers {
  Axis vertical, horizontal;
  Divisor group_channels;
  unsigned channels;

  __device__ long long locate(unsigned group, unsigned pixel, unsigned position) const {
    const unsigned channel = peel(position, group_channels) + group * group_channels.value;
    const unsigned column = peel(pixel, horizontal.in_length);
    const unsigned row = peel(pixel, vertical.in_length);
    const unsigned x = horizontal.output(column, peel(position, horizontal.taps));
    const unsigned y = vertical.output(row, position);
    const unsigned height = vertical.out_length.value, width = horizontal.out_length.value;
    if (y >= height || x >= width) return ZERO;
    return (long long)((pixel * height + y) * width + x) * channels + channel;
  }
};

// The weight, with its lines of input channels in the order of `Readers`.
struct Filters {
  Divisor group_filters;
  unsigned taps, group_channels;

  __device__ long long locate(unsigned group, unsigned line, unsigned channel) const {
    const unsigned filter = peel(line, group_filters) + group * group_filters.value;
    return ((long long)filter * taps + line) * group_channels + channel;
  }
};
