// Layout: one buffer holds a Box for each clip, and then uint8 RGB frames of any sizes. The output
// is [clip][frame][row][column][channel], size x size pixels a frame.
//
// Threads: one for each output pixel. It gathers its few source pixels under a triangle filter,
// which widens with the scale as PyTorch's antialiasing does. Neighbours share those through L1.

struct Box {
    float brightness, contrast, saturation;
    int mirror;
    // The offset leads from the buffer's start to the box's first pixel. It and the pitches count
    // bytes.
    alignas(8) Index offset, frame_pitch, row_pitch, height, width, label;
};

// The source pixels [first, end) that make one output pixel, along one side.
struct Taps {
    int first, end;
    float centre, slope;

    __device__ Taps(int output, int source_length, int output_length) {
        const float scale = float(source_length) / output_length, radius = fmaxf(scale, 1.0f);
        centre = scale * (output + 0.5f), slope = 1.0f / radius;
        first = max(int(centre - radius + 0.5f), 0);
        end = min(int(centre + radius + 0.5f), source_length);
    }
    __device__ float weight(int source) const {
        return fmaxf(1.0f - fabsf(source + 0.5f - centre) * slope, 0.0f);
    }
};

// `statistics` holds three means and three standard deviations, in grey levels.
template <typename T>
__global__ void transform_clips(const unsigned char* __restrict__ buffer, T* __restrict__ out,
                                const float* __restrict__ statistics, Index pixels, Divisor size,
                                Divisor num_segments) {
    const Index i = thread_index();
    if (i >= pixels) return;
    const Split column = split(i, size), row = split(column.quotient, size);
    const Split frame = split(row.quotient, num_segments);
    const Box box = reinterpret_cast<const Box*>(buffer)[frame.quotient];
    const Index x = box.mirror ? size.value - 1 - column.remainder : column.remainder;
    const Taps down(row.remainder, box.height, size.value), across(x, box.width, size.value);

    const unsigned char* source = buffer + box.offset + frame.remainder * box.frame_pitch;
    float rgb[3] = {}, total = 0;
    for (int r = down.first; r < down.end; ++r) {
        for (int c = across.first; c < across.end; ++c) {
            const float weight = down.weight(r) * across.weight(c);
            const unsigned char* pixel = source + r * box.row_pitch + 3 * c;
#pragma unroll
            for (int e = 0; e < 3; ++e) rgb[e] += weight * pixel[e];
            total += weight;
        }
    }

    const float grey = 0.299f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2];
    const float gain = box.brightness / total;
#pragma unroll
    for (int e = 0; e < 3; ++e) {
        const float lit = gain * (grey + box.saturation * (rgb[e] - grey));
        const float level = fminf(fmaxf(127.5f + box.contrast * (lit - 127.5f), 0.0f), 255.0f);
        out[3 * i + e] = T((level - statistics[e]) / statistics[3 + e]);
    }
}
