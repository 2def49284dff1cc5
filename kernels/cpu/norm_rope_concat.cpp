// Norms, joins, rotates and transposes Q, K and V, reading and writing each value once.
#include "tiling/norm_rope_concat.h"

#include "extend.h"

namespace atb {
namespace {

struct NormRopeConcat : NormRopeConcatArguments {
  static constexpr int kValue = 2, kEncoder = 3;
  static constexpr int64_t kTogether = 8;  // heads whose square roots are under way at once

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

  void move(const Run& run) const {
    const Tensor in = streams[kValue + kEncoder * run.encoder], out = outputs[kValue];
    for (int64_t t = run.first; t < run.end; ++t) {
      for (int64_t h = 0; h < in.size(2); ++h) {
        const Row from = in.row(run.batch, t, h), to = out.row(run.batch, h, run.first_position + t);
        prefetch(in.row(run.batch, t + 1, h), in.size(3));
        prefetch(out.row(run.batch, h, run.first_position + t + 1), in.size(3));
        convert(to, from, in.size(3), nullptr);
      }
    }
  }

  void prepare(const Run& run) const {
    const Tensor in = streams[run.output + kEncoder * run.encoder], out = outputs[run.output];
    const int64_t heads = in.size(2), width = in.size(3), which = run.output + 2 * run.encoder;
    const HeadNorm& how = run.encoder ? encoder_norm : norm;
    const int64_t span = how.across_heads ? heads * width : width, spans = how.across_heads ? 1 : heads;
    const Tensor mean = means[which], rstd = rstds[which];
    const float* const weight = widen(weights[which].row(), span, weight_buffer);
    const float* const bias = widen(biases[which].row(), span, bias_buffer);

    for (int64_t t = run.first; t < run.end; ++t) {
      const int64_t position = run.first_position + t;
      const Rotation rotation = rotation_at(position);
      visit(in.row(run.batch, t), [&]<class T>(T* token) ATB_FORMULA {
        for (int64_t h = 0; h < heads; ++h) {
          const T* const head = token + h * in.stride(2);
          prefetch(in.row(run.batch, t + 1, h), t + 1 < run.end ? width : 0);
          write(token_buffer + h * width, width, [=](auto at) ATB_FORMULA { return at(head); });
        }
        for (int64_t first = 0; first < spans && how.kind != NormKind::NONE; first += kTogether) {
          Statistics stats[kTogether];
          const int64_t count = std::min(kTogether, spans - first);
          float* const values = token_buffer + first * span;
          for (int64_t s = 0; s < count; ++s) stats[s] = statistics(how.kind, values + s * span, span, how.eps);
          for (int64_t s = 0; s < count; ++s) {
            normalize(values + s * span, values + s * span, span, stats[s], weight, bias);
            if (!mean) continue;
            *mean.row(run.batch, t, first + s).as<float>() = stats[s].mean;
            *rstd.row(run.batch, t, first + s).as<float>() = stats[s].rstd;
          }
        }
        for (int64_t h = 0; h < heads; ++h) {
          prefetch(out.row(run.batch, h, position + 1), width);
          rotate(out.row(run.batch, h, position).as<T>(), token_buffer + h * width, width, rotation);
        }
      });
    }
  }

  // Positions past the end of the tables are not rotated.
  Rotation rotation_at(int64_t position) const {
    if (position >= cos.size(0)) return {nullptr, nullptr, 0, 1};
    const int64_t width = cos.size(1);
    return {widen(cos.row(position), width, cos_buffer), widen(sin.row(position), width, sin_buffer), width,
            rotary_chunk};
  }
};

Registered<NormRopeConcat> registered;

}  // namespace
}  // namespace atb
