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
    __device__ bool in_clip(Pixel pixel, Index step) const {
        return is_below(pixel.time + step, num_segments.value);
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

// The way from a window's first tap to one pack of its row.
struct Way {
    Index offset, down, across, step;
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
    __device__ Index window(Pixel of) const { return strides.at(of.frame, y(of, 0), x(of, 0)); }

    // Past the row's end, it is the way to the last pack.
    __device__ Way way(Index pack) const {
        const auto [tap, channels] = split(min(pack, packs - 1), channel_packs);
        const auto [down, across] = split(tap, taps_across);
        const Index step = shift.step(channels);
        return {strides.at(step, down * dilation_y, across * dilation_x) + channels, down, across,
                step};
    }

    __device__ bool holds(Pixel pixel, Way way, const Rows& rows) const {
        return is_below(y(pixel, way.down), height) & is_below(x(pixel, way.across), width) &
               rows.in_clip(pixel, way.step) & pixel.exists;
    }
};

// Up to 8 windows of up to 8x8 taps, for a thread that gathers from them again and again. Bytes,
// with a bit for each window, say which taps and which steps in time lie inside.
template <int COUNT>
struct Windows {
    Index starts[COUNT];
    unsigned long long down = 0, across = 0;
    unsigned steps = 0;

    __device__ Windows(const Columns& columns, const Rows& rows, Index first, int apart) {
        Pixel pixels[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const Pixel p = pixels[i] = rows[first + i * apart];
            starts[i] = columns.window(p);
            if (p.exists) steps |= (rows.in_clip(p, -1) | 1 << 8 | rows.in_clip(p, 1) << 16) << i;
        }
#pragma unroll 1
        for (int tap = 0; tap < max(columns.taps_down, columns.taps_across.value); ++tap) {
            unsigned ys = 0, xs = 0;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                ys |= is_below(columns.y(pixels[i], tap), columns.height) << i;
                xs |= is_below(columns.x(pixels[i], tap), columns.width) << i;
            }
            down |= 1ull * ys << 8 * tap, across |= 1ull * xs << 8 * tap;
        }
    }

    __device__ unsigned existing() const { return steps >> 8; }
    __device__ unsigned holding(Way way) const {
        return down >> 8 * way.down & across >> 8 * way.across & steps >> 8 * (way.step + 1);
    }
};
