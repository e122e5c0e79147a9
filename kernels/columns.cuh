// The columns of a convolution, gathered pack by pack and never written.
//
// Layout: NHWC with any strides, counted in packs. The columns have a row for each pixel of the
// result, and in it the packs of every tap in turn. The temporal shift only chooses the frame that
// a pack is read from. Whatever lies outside the image, the clip or the matrix reads as zeros.

__device__ inline bool is_below(Index i, Index end) {  // and not below zero
    if constexpr (sizeof(Index) == 4) return unsigned(i) < unsigned(end);
    else return (unsigned long long)i < (unsigned long long)end;
}

struct Pixel {
    Index frame, y, x, time;
    bool exists;
};

struct Rows {
    Divisor width, height, num_segments;
    alignas(8) Index count;

    __device__ Pixel operator[](Index row) const {
        const auto [line, x] = split(min(row, count - 1), width);
        const auto [frame, y] = split(line, height);
        return {frame, y, x, split(frame, num_segments).remainder, row < count};
    }
};

struct Strides {
    alignas(8) Index frame, line, pixel;

    __device__ Index at(Index n, Index y, Index x) const {
        return n * frame + y * line + x * pixel;
    }
    __device__ Index at(Pixel p) const { return at(p.frame, p.y, p.x); }
};

struct Shift {
    alignas(8) Index first_end, second_end, first_step, second_step;

    __device__ Index step(Index pack) const {  // without a branch
        return (pack < first_end) * (first_step - second_step) + (pack < second_end) * second_step;
    }
};

// What must lie inside for a pack to be read, as bits: one of 8 taps down, one of 8 across, and one
// of 3 steps in time.
constexpr unsigned DOWN_BIT = 1, ACROSS_BIT = 1 << 8, PIXEL_BIT = 1 << 17, NEVER = 1u << 31;

__device__ inline bool has_all(unsigned bits, unsigned needs) { return !(needs & ~bits); }

__device__ inline unsigned step_bit(Index step) { return PIXEL_BIT / 2 << (step + 1); }

__device__ inline unsigned step_bits(Index time, Index num_segments) {
    return (time > 0) * step_bit(-1) | PIXEL_BIT | (time + 1 < num_segments) * step_bit(1);
}

// The way from a window's first tap to one pack of its row, and to the `packs` from there on.
struct Way {
    Index offset, packs;
    unsigned needs;
};

struct Columns {
    Divisor channel_packs, taps_across;
    alignas(8) Index taps_down, packs, height, width;
    alignas(8) Index stride_y, stride_x, dilation_y, dilation_x, padding_y, padding_x;
    Strides strides;
    Shift shift;

    __device__ Index y(Pixel of, Index tap) const {
        return of.y * stride_y - padding_y + tap * dilation_y;
    }
    __device__ Index x(Pixel of, Index tap) const {
        return of.x * stride_x - padding_x + tap * dilation_x;
    }

    // Past the row's end, it is the way to the last pack.
    __device__ Way way(Index pack) const {
        const auto [tap, own] = split(min(pack, packs - 1), channel_packs);
        const auto [down, across] = split(tap, taps_across);
        const Index step = shift.step(own);
        const Index end = own < shift.first_end    ? shift.first_end
                          : own < shift.second_end ? shift.second_end
                                                   : channel_packs.value;
        return {strides.at(step, down * dilation_y, across * dilation_x) + own, end - own,
                DOWN_BIT << down | ACROSS_BIT << across | step_bit(step)};
    }
};

// Windows of up to 8x8 taps: where each starts, and the bits of what lies inside.
template <int COUNT>
struct Windows {
    Index starts[COUNT];
    unsigned inside[COUNT];

    __device__ Windows(const Columns& columns, const Rows& rows, Index first, int apart) {
        Pixel pixels[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const Pixel p = pixels[i] = rows[first + i * apart];
            starts[i] = columns.strides.at(p.frame, columns.y(p, 0), columns.x(p, 0));
            inside[i] = p.exists * step_bits(p.time, rows.num_segments.value);
        }
#pragma unroll 1
        for (int tap = 0; tap < max(columns.taps_down, columns.taps_across.value); ++tap) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if (is_below(columns.y(pixels[i], tap), columns.height))
                    inside[i] |= DOWN_BIT << tap;
                if (is_below(columns.x(pixels[i], tap), columns.width))
                    inside[i] |= ACROSS_BIT << tap;
            }
        }
    }
};
