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

// A window that slides along one spatial axis.
struct Window {
  Divisor places, taps;
  int length, stride, padding, dilation;

  // The coordinate under a tap. In the padding it exceeds `length`, if need be by wrapping.
  __device__ unsigned coordinate(unsigned place, unsigned tap) const {
    return place * stride + tap * dilation - padding;
  }
};

// Channels-last images, with a line for each place of the window: the patch under it, by tap and
// then by channel. The batch is the group.
struct Patches {
  Window vertical, horizontal;
  Divisor group_channels;
  unsigned channels;

  __device__ long long locate(unsigned group, unsigned line, unsigned position) const {
    const unsigned channel = peel(position, group_channels) + group * group_channels.value;
    const unsigned column = peel(line, horizontal.places), row = peel(line, vertical.places);
    const unsigned x = horizontal.coordinate(column, peel(position, horizontal.taps));
    const unsigned y = vertical.coordinate(row, position);
    const unsigned height = vertical.length, width = horizontal.length;
    if (y >= height || x >= width) return ZERO;
    return (long long)((line * height + y) * width + x) * channels + channel;
  }
};

// The weight, with a line of input channels for each tap and filter: the order in which
// `Patches` reads the result's gradient.
struct Filters {
  Divisor group_filters, taps_across;
  unsigned filter_stride, vertical_stride, horizontal_stride;

  __device__ long long locate(unsigned group, unsigned line, unsigned channel) const {
    const unsigned filter = peel(line, group_filters) + group * group_filters.value;
    const unsigned across = peel(line, taps_across);
    const unsigned in_filter = line * vertical_stride + across * horizontal_stride + channel;
    return (long long)filter * filter_stride + in_filter;
  }
};

// The target. Its lines are the points of a grid, such as every other pixel of some images.
struct Grid {
  long long batch_stride, outer_stride, vertical_stride, horizontal_stride;
  Divisor height, width;

  __device__ long long locate(unsigned batch, unsigned line, unsigned position) const {
    const unsigned x = peel(line, width), y = peel(line, height);
    return batch * batch_stride + line * outer_stride + y * vertical_stride +
           x * horizontal_stride + position;
  }
};
