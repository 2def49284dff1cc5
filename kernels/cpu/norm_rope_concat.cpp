// Norms, joins, rotates and transposes Q, K and V, reading and writing each value once.
#include "tiling/norm_rope_concat.h"

#include "extend.h"

namespace atb {
namespace {

struct NormRopeConcat : NormRopeConcatArguments {
  static constexpr int kValue = 2, kEncoder = 3;

  // The tokens of one stream and one batch entry that a block takes.
  struct Run {
    int64_t output;
    bool encoder;
    int64_t batch, first, end, first_position;
  };

  void run(Block block) const {
    const auto mine = block.items(tiling);
    int64_t first = mine.front(), end = mine.back() + 1;  // counted from the stream at hand
    for (int64_t output = 0; output < outputs.size; ++output) {
      for (int64_t batch = 0; batch < outputs[output].size(0) && end > 0; ++batch) {
        int64_t position = 0;
        for (const bool encoder : {encoder_first, !encoder_first}) {
          const int64_t length = streams[output + kEncoder * encoder].size(1);
          const Run run{output, encoder, batch, std::max<int64_t>(first, 0), std::min(end, length), position};
          if (run.first < run.end) output == kValue ? move(run) : prepare(run);
          first -= length, end -= length, position += length;
        }
      }
    }
  }

  // Goes by tiles of tokens. A tile's input is fetched in the order of memory while the tile before is at work, and
  // each head's part of it is then one stretch of the output.
  template <class Body>
  void for_tiles(const Run& run, Body body) const {
    for (int64_t first = run.first, count; first < run.end; first += count) {
      const int64_t rotated = cos.size(0) - run.first_position - first;  // a tile is rotated wholly or not at all
      count = std::min({tile_tokens, run.end - first, rotated > 0 ? rotated : tile_tokens});
      body(first, count);
    }
  }

  void move(const Run& run) const {
    const Tensor in = streams[kValue + kEncoder * run.encoder], out = outputs[kValue];
    const int64_t heads = in.size(2), width = in.size(3);
    for_tiles(run, [&](int64_t first, int64_t count) {
      for (int64_t h = 0, next_t = 0, next_h = 0; h < heads; ++h) {
        for (int64_t t = first; t < first + count; ++t) {
          prefetch(in.row(run.batch, first + count + next_t, next_h), width);
          if (++next_h == heads) next_h = 0, ++next_t;
          prefetch(out.row(run.batch, h + 1, run.first_position + t), width);
          convert(out.row(run.batch, h, run.first_position + t), in.row(run.batch, t, h), width, nullptr);
        }
      }
    });
  }

  void prepare(const Run& run) const {
    const Tensor in = streams[run.output + kEncoder * run.encoder], out = outputs[run.output];
    const int64_t heads = in.size(2), width = in.size(3), which = run.output + 2 * run.encoder;
    const HeadNorm& how = run.encoder ? encoder_norm : norm;
    const int64_t span = how.across_heads ? heads * width : width;
    const float* const weight = widen(weights[which].row(), span, weight_buffer);
    const float* const bias = widen(biases[which].row(), span, bias_buffer);

    for_tiles(run, [&](int64_t first, int64_t count) {
      const Rotation rotation = rotation_at(run.first_position + first, count);
      for (int64_t h = 0; h < heads; ++h) {
        if (h == 0 || !how.across_heads) measure(run, first, count, h);
        const int64_t part = how.across_heads ? h * width : 0;
        const Affine affine{weight ? weight + part : nullptr, bias ? bias + part : nullptr};
        visit(in.row(run.batch, first, h), [&]<class T>(T* x) ATB_FORMULA {
          T* const to = out.row(run.batch, h, run.first_position + first).as<T>();
          write_head<T>({to, out.stride(2), count}, {x, in.stride(1), count}, out, how.kind, affine, rotation);
        });
      }
    });
  }

  struct Affine {
    const float *weight, *bias;
  };

  template <class T>
  ATB_INLINE void write_head(Strided<T> to, Strided<T> x, Tensor out, NormKind kind, Affine affine,
                             Rotation rotation) const {
    const Strided<T> next_head = to + out.stride(1);
    const Statistics* const stats = statistics_of_tile();
    with_norm(kind, affine.weight, affine.bias, [&](auto normed) ATB_FORMULA {
      rotate(to, out.size(3), rotation, [=](int64_t i, auto at) ATB_FORMULA {
        at.fetch(next_head[i]);
        return normed(at(x[i]), stats[i], at);
      });
    });
  }

  Statistics* statistics_of_tile() const { return reinterpret_cast<Statistics*>(statistics_buffer); }

  // The tokens' sums do not wait for one another, as they would if each were followed by its rotation.
  void measure(const Run& run, int64_t first, int64_t count, int64_t h) const {
    const Tensor in = streams[run.output + kEncoder * run.encoder];
    const int64_t width = in.size(3), stride = in.stride(1), which = run.output + 2 * run.encoder;
    const HeadNorm how = run.encoder ? encoder_norm : norm;
    Statistics* const stats = statistics_of_tile();
    if (how.kind == NormKind::NONE) {
      std::fill_n(stats, count, Statistics{0, 1});
    } else if (how.across_heads) {
      for (int64_t i = 0; i < count; ++i) stats[i] = across(in, run.batch, first + i, how);
    } else {
      visit(in.row(run.batch, first, h), [&]<class T>(T* x) ATB_FORMULA {
        const T* next = in.row(run.batch, first + count).as<T>() + h * count * width;
        for (int64_t i = 0; i < count; ++i, x += stride, next += width) {
          const auto values = [=](auto at) ATB_FORMULA { return at.fetch(next), at(x); };
          stats[i] = statistics(how.kind, x, width, how.eps, values);
        }
      });
    }
    for (int64_t i = 0; i < count && means[which]; ++i) {
      *means[which].row(run.batch, first + i, h).as<float>() = stats[i].mean;
      *rstds[which].row(run.batch, first + i, h).as<float>() = stats[i].rstd;
    }
  }

  Statistics across(Tensor in, int64_t batch, int64_t t, const HeadNorm& how) const {
    const int64_t heads = in.size(2), width = in.size(3);
    for (int64_t h = 0; h < heads; ++h) widen_into(token_buffer + h * width, in.row(batch, t, h), width);
    return statistics(how.kind, token_buffer, heads * width, how.eps);
  }

  // Positions past the end of the tables are not rotated.
  Rotation rotation_at(int64_t position, int64_t count) const {
    if (position >= cos.size(0)) return {nullptr, nullptr, 0, 0, 1};
    const int64_t width = cos.size(1);
    for (int64_t i = 0; i < count; ++i) {
      prefetch(cos.row(position + count + i), width), prefetch(sin.row(position + count + i), width);
      widen_into(cos_buffer + i * width, cos.row(position + i), width);
      widen_into(sin_buffer + i * width, sin.row(position + i), width);
    }
    return {cos_buffer, sin_buffer, width, width, rotary_chunk};
  }
};

Registered<NormRopeConcat> registered;

}  // namespace
}  // namespace atb
